"""Prints a run's least arithmetic, and this machine's rate: `python -m benchmarks.speed.limit JOB RUN`."""

import json
import sys
import timeit
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoConfig

from grpo.learner.compat import onednn_linear
from grpo.learner.cpu_kernels import has_onednn
from grpo.learner.loading import find_blocks, meta_model
from grpo.learner.packing import build_pack
from grpo.types import TrainingGroup, Trajectory

PASSES = 5  # sampling, the reference, forward, and two products backward
SIDE = 2048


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


def flops(groups: list[TrainingGroup], model: Any) -> int:
    """The matrix products of the batch's distinct tokens, as one tree."""
    samples = [trajectory for group in groups for trajectory in group.trajectories]
    tree = build_pack(samples, range(len(samples)))
    body = sum(weight.numel() for weight in find_blocks(model)[1].parameters() if weight.ndim == 2)
    head = model.get_output_embeddings().weight.numel()
    return 2 * PASSES * (body * len(tree.token_ids) + head * len(tree.predictors.unique()))


def rate(multiply: Any) -> float:
    square = torch.randn(SIDE, SIDE)
    return 2 * SIDE**3 / min(timeit.repeat(partial(multiply, square, square), number=2, repeat=8)) * 2


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    model = meta_model(AutoConfig.from_pretrained(job["model"]))
    needed = fmean(flops(groups, model) for groups in batches(job, Path(sys.argv[2]))[1:])
    rates = {"torch.mm": rate(torch.mm)} | ({"oneDNN": rate(onednn_linear)} if has_onednn() else {})
    print(json.dumps({"flops": needed, "rates": rates}))


if __name__ == "__main__":
    main()
