"""Prints the MiB that a step adds to a tiny learner with a large vocabulary: `python -m benchmarks.speed.lengths N`."""

import random
import re
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, LlamaConfig

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import LearnerSettings, TrainSettings
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup, Trajectory

VOCABULARY, PROMPT, SAMPLES = 150_000, 10, 8


def mib(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def group(length: int) -> TrainingGroup:
    rng, chosen = random.Random(0), tuple(range(PROMPT, PROMPT + length))
    whole = [(*range(PROMPT), *rng.choices(range(VOCABULARY), k=length)) for _ in range(SAMPLES)]
    return TrainingGroup(tuple(Trajectory(t, chosen, (0.0,) * length) for t in whole), tuple(range(SAMPLES)))


def main() -> None:
    length = int(sys.argv[1])
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        settings = AlgorithmSettings(), TrainSettings(), LearnerSettings()
        learner = Learner(LearnerSpec(folder, "cpu", "float32", 1.0, length, PROMPT + length, *settings))

    def step(groups: list[TrainingGroup], number: int) -> None:
        learner.step(groups, compute_advantages(learner.algorithm, groups), number)

    step([group(2)], 1)  # which makes the optimiser's state
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = mib("VmRSS")
    step([group(length)], 2)
    print(mib("VmHWM") - before)


if __name__ == "__main__":
    main()
