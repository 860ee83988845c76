"""The few records that cross folders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollout_workers.types import Floats, Image, Ints, KeptSets, Sample

Metrics = dict[str, float | None]
UNSCORED = "pass/unscored"  # the metric that counts the samples which pass@k leaves out
Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True, eq=False)
class Turn:
    """One call of the engine in a rollout: the ids that it was given, and what it sampled."""

    context: Ints
    sample: Sample
    images: tuple[Image, ...] = ()  # in the context

    @property
    def seen(self) -> tuple[Image, ...]:
        """The images, with any features that the engine has returned."""
        pairs = zip(self.images, self.sample.features, strict=False)
        return tuple(replace(image, features=features) for image, features in pairs) or self.images

    def extends(self, earlier: "Turn") -> bool:
        """Whether this turn's context begins with the earlier turn's context and sample."""
        whole = np.concatenate([earlier.context, earlier.sample.token_ids])
        same_images = all(a.digest == b.digest for a, b in zip(self.images, earlier.images, strict=False))
        return same_images and np.array_equal(self.context[: len(whole)], whole)


@dataclass(eq=False)
class Branch:
    """A token sequence, and the positions in it that the policy sampled. They need not be contiguous.

    The sequence is `prefix` and then `rest`. So a group holds its prompt once, and a sample's ids are not copied.
    """

    rest: Ints
    sampled_positions: range | Ints  # in the whole sequence: ascending, and never 0
    prefix: Ints
    images: tuple[Image, ...] = field(default=(), kw_only=True)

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


@dataclass(init=False, eq=False)
class Trajectory(Branch):
    """One row of a batch: the sampled tokens of a sample, or of all the turns of an episode.

    It is its own first branch. An episode has further ones where a turn's context does not extend the turn before.
    """

    sampler_logprobs: Floats  # one for each sampled token, branch after branch
    kept: KeptSets  # one for each too, or none
    forks: tuple[Branch, ...]  # the branches after the first
    turns: int

    def __init__(
        self,
        rest: ArrayLike,
        sampled_positions: ArrayLike,
        sampler_logprobs: ArrayLike,
        kept: KeptSets | Sequence[Sequence[int]] = (),
        prefix: ArrayLike = (),
        forks: Sequence[Branch] = (),
        turns: int = 1,
        images: tuple[Image, ...] = (),
    ) -> None:
        self.prefix, self.rest = np.asarray(prefix, np.int32), np.asarray(rest, np.int32)
        positions = sampled_positions
        self.sampled_positions = positions if isinstance(positions, range) else np.asarray(positions, np.int32)
        self.sampler_logprobs, self.kept = np.asarray(sampler_logprobs, np.float32), KeptSets.of(kept)
        self.forks, self.turns, self.images = tuple(forks), turns, images

    @classmethod
    def from_sample(
        cls, prompt_ids: Sequence[int] | Ints, sample: Sample, images: tuple[Image, ...] = ()
    ) -> "Trajectory":
        positions = range(len(prompt_ids), len(prompt_ids) + len(sample.token_ids))
        return cls(sample.token_ids, positions, sample.logprobs, sample.kept, prefix=prompt_ids, images=images)

    @classmethod
    def from_turns(cls, turns: Sequence[Turn]) -> "Trajectory":
        """Each turn is scored in the context in which it was sampled. Without turns, the row has no tokens."""
        turns = [turn for turn in turns if len(turn.sample.token_ids)]
        if not turns:
            return cls((), (), (), turns=0)
        if len(turns) == 1:  # which needs no copy
            return cls.from_sample(turns[0].context, turns[0].sample, turns[0].seen)
        starts = [0, *(number for number in range(1, len(turns)) if not turns[number].extends(turns[number - 1]))]
        first, *forks = (_merged(turns[start:stop]) for start, stop in pairwise([*starts, len(turns)]))
        logprobs, sets = np.concatenate([turn.sample.logprobs for turn in turns]), [turn.sample.kept for turn in turns]
        kept = KeptSets(np.concatenate([each.ids for each in sets]), np.concatenate([each.sizes for each in sets]))
        return cls(first.rest, first.sampled_positions, logprobs, kept, first.prefix, forks, len(turns), first.images)

    @property
    def length(self) -> int:
        """The number of sampled tokens, in all branches."""
        return len(self.sampler_logprobs)

    @property
    def branches(self) -> tuple[Branch, ...]:
        return (self, *self.forks) if self.length else ()

    @property
    def unpacked_tokens(self) -> int:
        """What the model would read if no prefix were shared."""
        return sum(branch.input_length for branch in self.branches)

    def cut(self, length: int) -> "Trajectory":
        """The same with only its first `length` sampled tokens, of which there must be one unless it has none."""
        if length == self.length:
            return self
        branches, left = [], length
        for branch in self.branches:
            if left > 0:
                branches.append(
                    Branch(branch.rest, branch.sampled_positions[:left], branch.prefix, images=branch.images)
                )
            left -= len(branch.sampled_positions)
        (first, *forks), logprobs, sizes = branches, self.sampler_logprobs[:length], self.kept.sizes[:length]
        kept = KeptSets(self.kept.ids[: sizes.sum()], sizes)
        return Trajectory(
            first.rest, first.sampled_positions, logprobs, kept, first.prefix, forks, self.turns, first.images
        )


def _merged(turns: Sequence[Turn]) -> Branch:
    """Each of these turns extends the one before, so the last one holds all the tokens, and no context is copied."""
    positions = [len(turn.context) + np.arange(len(turn.sample.token_ids), dtype=np.int32) for turn in turns]
    last = turns[-1]
    return Branch(
        last.sample.token_ids, np.concatenate(positions), np.asarray(last.context, np.int32), images=last.seen
    )


@dataclass(frozen=True)
class TrainingGroup:
    """One prompt's samples, as the learner gets them."""

    trajectories: tuple[Trajectory, ...]
    rewards: tuple[float | None, ...]  # None is an unscored sample, which has no gradient and is in no baseline
    greedy_reward: float | None = None  # for the `greedy` baseline
    # For `separate_rewards`: each reward's weight and values, by its label. Only the driver reads them.
    parts: Mapping[str, tuple[float, tuple[float | None, ...]]] = field(default_factory=dict)
    is_rewarded: bool = True  # if not, its rewards of 0 only keep the samples in the loss, for a teacher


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
    best_checkpoint: Path | None = None  # of those that are kept and were evaluated
