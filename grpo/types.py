"""MERGED: What a finished run returns.

What the learner is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout_workers.types import Sample


@dataclass(frozen=True)
class Trajectory:
    """A token sequence, and the positions in it that the policy chose. They need not be contiguous."""

    token_ids: tuple[int, ...]
    chosen: tuple[int, ...]  # ascending, and never 0
    sampler_logprobs: tuple[float, ...]  # one for each chosen position
    kept: tuple[Sequence[int], ...] = ()  # under top-k or top-p: what each choice was made among, with itself first

    @classmethod
    def from_sample(cls, prompt_ids: tuple[int, ...], sample: Sample) -> "Trajectory":
        tokens = prompt_ids + sample.token_ids
        return cls(tokens, tuple(range(len(prompt_ids), len(tokens))), sample.logprobs, sample.kept)

    @property
    def inputs(self) -> tuple[int, ...]:
        """What the model must read: the last chosen token predicts nothing."""
        return self.token_ids[: self.chosen[-1]]


@dataclass(frozen=True)
class ScoredGroup:
    trajectories: tuple[Trajectory, ...]
    rewards: tuple[float | None, ...]  # None is unscored: it has no gradient and is in no baseline


@dataclass(frozen=True)
class RunResult:
    output_dir: Path
    model_dir: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    evaluations: list[dict[str, Any]] = field(repr=False)  # the lines of eval.jsonl; none without data.eval
