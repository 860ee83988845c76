"""Prints this machine's rates, and each phase's roofline: `python -m benchmarks.speed.limit JOB RUN [RATES…]`.

The best of these rates and any earlier ones count, as a slow minute says nothing of a limit.
A pass takes at least as long as its products at the best rate, and as reading its weights and its cache once.
"""

import json
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

from grpo.learner.compat import onednn_linear
from grpo.learner.cpu_kernels import has_onednn
from grpo.learner.loading import find_blocks, meta_model
from grpo.learner.packing import build_pack
from grpo.types import TrainingGroup, Trajectory

LEARNER_PASSES = 4  # the reference, forward, and two products backward
ADAM_BYTES = 28  # for a weight: it reads the gradient, and reads and writes the weight and its two moments
SIDE = 2048
BUFFER_ELEMENTS = 2**27  # far more than any cache holds


class Machine(NamedTuple):
    flops: float  # in a second
    bandwidth: float  # in bytes a second


class Cost(NamedTuple):
    """What one token takes."""

    body: int  # FLOPs
    head: int
    attention: int  # FLOPs for each token that it sees
    cache: int  # bytes

    @classmethod
    def of(cls, model: Any, size: int) -> "Cost":
        config, layers = model.config, find_blocks(model)[1]
        body = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2)
        heads = config.num_attention_heads, config.num_key_value_heads
        queries, keys = (len(layers) * config.head_dim * count for count in heads)
        return cls(2 * body, 2 * model.get_output_embeddings().weight.numel(), 4 * queries, 2 * keys * size)


def batches(job: dict[str, Any], run: Path) -> list[list[TrainingGroup]]:
    """Those that a run of the job learned from."""
    prompts, size = iter(job["prompt_ids"]), job["settings"]["num_generations"]

    def group(rows: list[dict[str, Any]]) -> TrainingGroup:
        prompt = tuple(next(prompts))
        whole = [(*prompt, *row["completion_ids"]) for row in rows]
        samples = (Trajectory(t, tuple(range(len(prompt), len(t))), (0.0,) * (len(t) - len(prompt))) for t in whole)
        return TrainingGroup(tuple(samples), tuple(row["reward"] for row in rows))

    steps = [list(map(json.loads, path.read_text().splitlines())) for path in sorted(run.glob("samples/step-*"))]
    return [[group(rows[first : first + size]) for first in range(0, len(rows), size)] for rows in steps]


def rooflines(groups: list[TrainingGroup], model: Any, size: int, machine: Machine) -> dict[str, float]:
    """The least seconds for a batch, in which each distinct prefix is computed once. A number has `size` bytes."""
    cost, samples = Cost.of(model, size), [trajectory for group in groups for trajectory in group.trajectories]
    tree = build_pack(samples, range(len(samples)))
    flops = cost.body + cost.attention * (tree.positions + 1)
    flops[tree.predictors.unique()] += cost.head
    # Sampling reads the prompts in its pass 0, and in pass n the tokens that predict the samples' tokens n.
    passes = torch.zeros_like(flops)
    passes[tree.predictors] = torch.cat([torch.arange(length) for length in tree.lengths])
    by_pass = passes.bincount(flops.double())
    read = size * (cost.body + cost.head) / 2 + cost.cache * _cached_tokens(samples, len(by_pass))
    sample = torch.maximum(by_pass / machine.flops, read / machine.bandwidth).sum()
    learn = LEARNER_PASSES * flops.sum() / machine.flops + ADAM_BYTES * model.num_parameters() / machine.bandwidth
    return {"sample": float(sample), "learn": float(learn)}


def _cached_tokens(samples: list[Trajectory], passes: int) -> torch.Tensor:
    """For each pass, the distinct tokens of the samples that are still running."""
    running = ([each.cut(number + 1) for each in samples if each.length > number] for number in range(passes))
    return torch.tensor([len(build_pack(cut, range(len(cut))).token_ids) for cut in running], dtype=torch.float64)


def measure_machine(dtype: torch.dtype) -> Machine:
    """The best of several tries, and of several libraries."""

    def seconds(work: Callable[[], object]) -> float:
        return min(timeit.repeat(work, number=1, repeat=30))

    square, buffer = torch.randn(SIDE, SIDE, dtype=dtype), torch.rand(BUFFER_ELEMENTS // SIDE, SIDE)
    libraries: list[Any] = [torch.mm, *[onednn_linear] * (has_onednn() and dtype == torch.float32)]
    multiplying = min(seconds(partial(multiply, square, square)) for multiply in libraries)
    reading = min(seconds(buffer.sum), seconds(partial(torch.mv, buffer, buffer[0])))
    return Machine(2 * SIDE**3 / multiplying, buffer.nbytes / reading)


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    model = meta_model(AutoConfig.from_pretrained(job["model"]))
    dtype, drawn = getattr(torch, job["dtype"]), batches(job, Path(sys.argv[2]))
    seen = [measure_machine(dtype), *map(json.loads, sys.argv[3:])]
    best = Machine(*map(max, zip(*seen, strict=True)))
    found = [rooflines(groups, model, dtype.itemsize, best) for groups in drawn[1:] or drawn]
    print(json.dumps({"rates": best} | {phase: fmean(each[phase] for each in found) for phase in found[0]}))


if __name__ == "__main__":
    main()
