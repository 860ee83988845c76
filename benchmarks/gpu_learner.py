"""A learner's step on one GPU, with sparse and with dense attention: `python -m benchmarks.gpu_learner`.

The models are random, in the shapes of Qwen2.5. It needs no download, no Ray and no vLLM.
"""

import gc
import random
import tempfile
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import LearnerSettings, LoraSettings, TrainSettings
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup, Trajectory
from rollout_workers.types import Phase

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"0.5B": (896, 4864, 24, 14, 2), "1.5B": (1536, 8960, 28, 12, 2)}
PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS, VOCABULARY = 8, 8, 100, 512, 151_936
# The model, the adapter's rank, the tokens of a micro-batch, and whether attention is sparse.
CASES = [
    ("0.5B", None, 4096, True),
    ("0.5B", None, 4096, False),
    ("0.5B", None, 16384, True),
    ("0.5B", None, 16384, False),
    ("1.5B", 32, 4096, True),
]


def batch(seed: int) -> list[TrainingGroup]:
    rng = random.Random(seed)

    def sample(prompt: list[int]) -> Trajectory:
        tokens = (*prompt, *rng.choices(range(VOCABULARY), k=rng.randint(NEW_TOKENS // 2, NEW_TOKENS)))
        return Trajectory(tokens, tuple(range(len(prompt), len(tokens))), (0.0,) * (len(tokens) - len(prompt)))

    prompts = [rng.choices(range(VOCABULARY), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    return [TrainingGroup(tuple(map(sample, [p] * GROUP)), tuple(rng.random() for _ in range(GROUP))) for p in prompts]


def measure(folder: str, rank: int | None, budget: int, sparse: bool) -> str:
    settings = LearnerSettings(micro_batch_tokens=budget, sparse_attention=sparse)
    lengths, lora = (NEW_TOKENS, PROMPT_TOKENS + NEW_TOKENS), LoraSettings(rank=rank)
    learner = Learner(
        LearnerSpec(
            folder, "cuda", "bfloat16", 1.0, *lengths, AlgorithmSettings(), TrainSettings(), settings, lora=lora
        )
    )
    torch.cuda.reset_peak_memory_stats()
    seconds, rates = [], []
    for step in range(1, 5):
        start = time.perf_counter()
        groups = batch(step)
        tokens = learner.step(groups, compute_advantages(learner.algorithm, groups), step).metrics["tokens/packed"]
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        rates.append(tokens / seconds[-1])
    peak = torch.cuda.max_memory_reserved() / 2**30
    for phase in (Phase.SAMPLE, Phase.LEARN):  # the first time, it also pins main memory
        learner.set_phase(phase)
    start = time.perf_counter()
    learner.set_phase(Phase.SAMPLE)
    offloaded = torch.cuda.memory_reserved() / 2**30
    learner.set_phase(Phase.LEARN)
    round_trip = time.perf_counter() - start
    return f"{median(rates[1:]):,.0f} | {seconds[0]:.1f} | {peak:.1f} | {offloaded:.2f} | {round_trip:.2f}"


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("| model | LoRA | budget | sparse | tokens/s | first step, s | peak GiB | GiB offloaded | round trip, s |")
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            config = Qwen2Config(vocab_size=VOCABULARY, tie_word_embeddings=True, **dict(zip(KEYS, shape, strict=True)))
            with torch.device("cuda"):
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            for _, rank, budget, sparse in (case for case in CASES if case[0] == name):
                gc.collect()
                torch.cuda.empty_cache()
                print(f"| {name} | {rank} | {budget} | {sparse} | {measure(folder, rank, budget, sparse)} |")


if __name__ == "__main__":
    main()
