"""The few records that cross folders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout_workers.types import Sample

Metrics = dict[str, float | None]
Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Trajectory:
    """A token sequence, and the positions in it that the policy sampled. They need not be contiguous."""

    token_ids: tuple[int, ...]
    sampled_positions: tuple[int, ...]  # ascending, and never 0
    sampler_logprobs: tuple[float, ...]  # one for each sampled position
    kept: tuple[Sequence[int], ...] = ()  # for each, the ids that passed top-k and top-p, the sampled one first

    @classmethod
    def from_sample(cls, prompt_ids: tuple[int, ...], sample: Sample) -> "Trajectory":
        tokens = prompt_ids + sample.token_ids
        return cls(tokens, tuple(range(len(prompt_ids), len(tokens))), sample.logprobs, sample.kept)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that the model must read. The last sampled token predicts nothing, so it is left out."""
        return self.token_ids[: self.sampled_positions[-1]]


@dataclass(frozen=True)
class TrainingGroup:
    """One prompt's samples, as the learner gets them."""

    trajectories: tuple[Trajectory, ...]
    rewards: tuple[float | None, ...]  # None is an unscored sample, which has no gradient and is in no baseline


@dataclass(frozen=True)
class StepResult:
    """What the learner did with one batch."""

    updates: int  # the optimiser updates that were applied
    skipped: bool  # whether an update was left out because its loss or gradient was not finite
    logprob_gap: float  # the mean difference between the sampler's log-probs and the learner's
    seconds: float  # by the learner's own clock, as the driver may be sampling meanwhile
    metrics: dict[str, float]  # only for the logs

    @property
    def needs_sync(self) -> bool:
        return self.updates > 0 or not self.skipped


@dataclass(frozen=True)
class RunResult:
    """What `grpo.train` returns."""

    output_dir: Path
    model_dir: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    evaluations: list[dict[str, Any]] = field(repr=False)  # the lines of eval.jsonl; none without data.eval
