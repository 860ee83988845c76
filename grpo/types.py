"""The few records that cross folders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollout_workers.types import Floats, Ints, KeptSets, Sample

Metrics = dict[str, float | None]
Callback = Callable[[dict[str, Any]], object]


@dataclass(init=False, eq=False)
class Trajectory:
    """A token sequence, and the positions in it that the policy sampled. They need not be contiguous.

    The sequence is `prefix` and then `rest`. So a group holds its prompt once, and a sample's ids are not copied.
    """

    rest: Ints
    sampled_positions: range | Ints  # in the whole sequence: ascending, and never 0
    sampler_logprobs: Floats  # one for each sampled position
    kept: KeptSets  # one for each too, or none
    prefix: Ints

    def __init__(
        self,
        rest: ArrayLike,
        sampled_positions: ArrayLike,
        sampler_logprobs: ArrayLike,
        kept: KeptSets | Sequence[Sequence[int]] = (),
        prefix: ArrayLike = (),
    ) -> None:
        self.prefix, self.rest = np.asarray(prefix, np.int32), np.asarray(rest, np.int32)
        positions = sampled_positions
        self.sampled_positions = positions if isinstance(positions, range) else np.asarray(positions, np.int32)
        self.sampler_logprobs, self.kept = np.asarray(sampler_logprobs, np.float32), KeptSets.of(kept)

    @classmethod
    def from_sample(cls, prompt_ids: Sequence[int] | Ints, sample: Sample) -> "Trajectory":
        positions = range(len(prompt_ids), len(prompt_ids) + len(sample.token_ids))
        return cls(sample.token_ids, positions, sample.logprobs, sample.kept, prefix=prompt_ids)

    @property
    def token_ids(self) -> Ints:
        return np.concatenate([self.prefix, self.rest])

    @property
    def input_length(self) -> int:
        """The number of tokens that the model must read. The last sampled token predicts nothing, so it is left out."""
        return int(self.sampled_positions[-1])

    def tokens(self, start: int, stop: int) -> Ints:
        """Returns `token_ids[start:stop]` without reading the others."""
        skipped = len(self.prefix)
        return np.concatenate([self.prefix[start:stop], self.rest[max(start - skipped, 0) : max(stop - skipped, 0)]])


@dataclass(frozen=True)
class TrainingGroup:
    """One prompt's samples, as the learner gets them."""

    trajectories: tuple[Trajectory, ...]
    rewards: tuple[float | None, ...]  # None is an unscored sample, which has no gradient and is in no baseline


@dataclass(frozen=True)
class GroupAddress:
    """A `TrainingGroup` without its samples, which are group `place` of the engines' output number `output`."""

    output: int
    place: int
    prompt_ids: Ints
    rewards: tuple[float | None, ...]

    def read(self, outputs: Sequence[list[list[Sample]]]) -> TrainingGroup:
        samples = outputs[self.output][self.place]
        return TrainingGroup(tuple(Trajectory.from_sample(self.prompt_ids, each) for each in samples), self.rewards)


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
