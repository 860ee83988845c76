"""A learner's step on one GPU: `python -m benchmarks.gpu_learner`.

The model is random, in the shape of Qwen3-0.6B. It needs no download, no Ray and no vLLM.
"""

import gc
import random
import tempfile
import time
from statistics import median
from typing import Any, NamedTuple

import torch

from grpo.commands.random_model import save_random_model
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import LearnerSettings, LoraSettings, TrainSettings
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.types import TrainingGroup, Trajectory
from rollout_workers.types import Phase

MODEL = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
PROMPT_TOKENS, STEPS = 100, 4


class Work(NamedTuple):
    prompts: int
    group: int
    shortest: int
    longest: int


WORKS = {
    "1 × 16K": Work(1, 1, 16_285, 16_285),
    "1 × 15 to 16K": Work(1, 1, 15_000, 16_285),
    "8 × 8": Work(8, 8, 256, 512),
}
# The work, the KL term, the adapter's rank, and the learner's settings.
CASES: list[tuple[str, str, int | None, dict[str, Any]]] = [
    ("1 × 16K", "none", None, {}),
    ("1 × 15 to 16K", "none", None, {}),
    ("1 × 16K", "k3-as-loss", None, {}),
    ("1 × 16K", "none", 16, {}),
    ("8 × 8", "none", None, {"micro_batch_tokens": 4096}),
    ("8 × 8", "none", None, {"sparse_attention": False}),
    ("8 × 8", "none", None, {}),
    ("1 × 16K", "none", None, {"compile": True}),
    ("1 × 15 to 16K", "none", None, {"compile": True}),
    ("8 × 8", "none", None, {"compile": True}),
]


def batch(work: Work, seed: int) -> list[TrainingGroup]:
    rng, vocabulary = random.Random(seed), range(MODEL["vocab_size"])

    def sample(prompt: list[int]) -> Trajectory:
        tokens = (*prompt, *rng.choices(vocabulary, k=rng.randint(work.shortest, work.longest)))
        return Trajectory(tokens, range(len(prompt), len(tokens)), (0.0,) * (len(tokens) - len(prompt)))

    prompts = [rng.choices(vocabulary, k=PROMPT_TOKENS) for _ in range(work.prompts)]
    return [TrainingGroup(tuple(sample(each) for _ in range(work.group)), (0.0,) * work.group) for each in prompts]


def make_learner(folder: str, work: Work, term: str, rank: int | None, settings: dict[str, Any]) -> Learner:
    gc.collect()
    torch.cuda.empty_cache()
    torch.compiler.reset()
    algorithm = AlgorithmSettings.model_validate({"kl": {"term": term}})
    lengths, sections = (work.longest, PROMPT_TOKENS + work.longest), (TrainSettings(), LearnerSettings(**settings))
    spec = LearnerSpec(folder, "cuda", "bfloat16", 1.0, *lengths, algorithm, *sections, lora=LoraSettings(rank=rank))
    return Learner(spec)


def timed_step(learner: Learner, work: Work, step: int) -> tuple[float, float]:
    """Returns its seconds, and the distinct tokens that it learned from in a second."""
    groups, advantages = batch(work, step), torch.randn(work.prompts, work.group, dtype=torch.float64)
    start = time.perf_counter()
    tokens = learner.step(groups, advantages, step).metrics["tokens/packed"]
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return seconds, tokens / seconds


def measure(learner: Learner, work: Work) -> str:
    torch.cuda.reset_peak_memory_stats()
    seconds, rates = zip(*(timed_step(learner, work, step) for step in range(1, STEPS + 1)), strict=True)
    peaks = f"{torch.cuda.max_memory_allocated() / 2**30:.1f} | {torch.cuda.max_memory_reserved() / 2**30:.1f}"
    return f"{median(rates[1:]):,.0f} | {seconds[0]:.1f} | {peaks}"


def offloading(learner: Learner) -> str:
    for phase in (Phase.SAMPLE, Phase.LEARN):  # the first time, it also pins main memory
        learner.set_phase(phase)
    start = time.perf_counter()
    learner.set_phase(Phase.SAMPLE)
    left = torch.cuda.memory_reserved() / 2**30
    learner.set_phase(Phase.LEARN)
    return f"Offloading leaves {left:.2f} GiB on the GPU. There and back takes {time.perf_counter() - start:.2f} s."


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("| samples | KL term | LoRA | settings | tokens/s | first step, s | GiB allocated | GiB reserved |")
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder, MODEL)
        for name, *case in CASES:
            learner = None  # which frees the last one
            learner = make_learner(folder, WORKS[name], *case)  # type: ignore[arg-type]
            print("|", " | ".join(map(str, [name, *case, measure(learner, WORKS[name])])), "|", flush=True)
        print(learner and offloading(learner))


if __name__ == "__main__":
    main()
