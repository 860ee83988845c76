"""Batches with `rollout.in_flight`: the engines draw one stream of groups, which goes on across weight updates.

Steps take their groups from the stream in the order of the data, however long each took. So short samples are not
favoured, none is dropped, and a checkpoint needs only a position in the data. The stream is never more than
`max_staleness` batches ahead of the step, and that is what bounds the lag of every token.
"""

import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from fractions import Fraction
from statistics import fmean

from grpo.cluster.actors import Call
from grpo.data.order import derive_seed
from grpo.data.prompts import Prompt
from grpo.errors import StaleSampleError
from grpo.rollout.batches import BatchSource, RolloutBatch
from grpo.rollout.dispatch import SLICE_SECONDS, Dispatcher
from grpo.rollout.groups import Group, UnscoredGroups
from grpo.types import Metrics, StepResult
from rollout_workers.types import Request, Sample


@dataclass
class PendingGroup:
    """A prompt that has been taken from the data, and that no step has taken yet."""

    prompt: Prompt
    seed: int
    step: int  # the one that will take it, unless dynamic sampling takes it sooner
    positions: list[int]  # these two are the position in the data after this prompt
    skipped: list[int]
    # By the number of the request: its samples, and with the `greedy` baseline its greedy one. Each is empty at first.
    samples: dict[int, list[Sample]] = field(default_factory=dict)
    scored: Group | None = None

    @property
    def is_drawn(self) -> bool:
        return all(self.samples.values())


@dataclass
class InFlightBatches(BatchSource):
    """The engines and the rewards are given work whenever the loop waits here, for a batch or for the learner."""

    def __post_init__(self) -> None:
        self.dispatcher, self.numbers = Dispatcher(self.pool), itertools.count()
        self.pending: list[PendingGroup] = []  # in the order of the data
        self.by_request: dict[int, PendingGroup] = {}  # those of them that are being drawn
        self.unscored: list[PendingGroup] = []  # and those that wait for the rewards
        self.scoring: Future[None] | None = None
        self.scoring_thread = ThreadPoolExecutor(1, "scoring")  # so that no engine waits for a reward
        self.step = 0
        self.latest_step: dict[int, int] = {}  # for each version, the last step whose old policy it was

    def sample(self, step: int) -> UnscoredGroups:
        self.step = self.latest_step[self.pool.version] = step
        self.pool.restarts.clear()
        return super().sample(step)

    def score(self, step: int, samples: UnscoredGroups, lag: int = 0) -> RolloutBatch:
        batch = super().score(step, samples)
        lag = max(lag for lag, _ in self._lags(batch))
        if lag > self.max_staleness:
            raise StaleSampleError(
                f"The batch of step {step} has a token from weights that are {lag} steps behind, and max_staleness is "
                f"{self.max_staleness}. A rollout worker missed a weight sync: see the logs in {self.pool.options.logs}"
            )
        curriculum = batch.curriculum and replace(batch.curriculum, skipped=self.last_taken.skipped)
        return replace(batch, lag=lag, data_positions=self.last_taken.positions, curriculum=curriculum)

    def sample_ahead(self, step: int, learning: Sequence[Call[StepResult]] = ()) -> None:
        """Returns as soon as the learner has ended. A lost worker is replaced by the sync that follows."""
        import ray

        while not ray.wait([call.ref for call in learning], timeout=0)[0] and self._start_work():
            self._wait_for_work()
        while self.dispatcher.calls:  # so that the next requests are divided among all the workers
            self._wait_for_work()

    def stop(self) -> None:
        self.dispatcher.drop_all()
        self.scoring_thread.shutdown()

    def metrics(self, batch: RolloutBatch) -> Metrics:
        lags, tokens = zip(*self._lags(batch), strict=True)
        return super().metrics(batch) | {"staleness/mean_lag": fmean(lags, tokens)}

    def _sample(self, count: int, seed_key: tuple[object, ...]) -> UnscoredGroups:
        """The next groups of the stream, for a batch or for dynamic sampling. They have their seeds already."""
        size = self.train.prompts_per_step
        ahead = min(self.max_staleness, self.train.steps - self.step) * size
        for place in range(len(self.pending), count + ahead):
            self.pending.append(self._request_next(self.step + max(0, 1 + (place - count) // size)))
        with self.timed("sample"):
            self._work_until(lambda: all(each.is_drawn for each in self.pending[:count]))
        return _samples_of(self.pending[:count])

    def _score(self, step: int, samples: UnscoredGroups) -> list[Group]:
        """Most were scored as they ended, so this waits only for the last."""
        taken = self.pending[: len(samples.prompts)]
        with self.timed("reward"):
            self._work_until(lambda: all(each.scored for each in taken))
        self.pending, self.last_taken = self.pending[len(taken) :], taken[-1]
        return [each.scored for each in taken if each.scored]

    def _request_next(self, step: int) -> PendingGroup:
        # Without dynamic sampling, this is the seed that the prompt has in an on-policy run.
        steps_before, index = divmod(sum(self.prompts.positions), self.train.prompts_per_step)
        (prompt,), seed = self.prompts.take(1), derive_seed(self.train.seed, "train", steps_before + 1, index)
        group = PendingGroup(prompt, seed, step, list(self.prompts.positions), list(self.prompts.skipped))
        for sampling in [self.sampling, self.greedily] if self.algorithm.needs_greedy_sample else [self.sampling]:
            number = next(self.numbers)
            self.dispatcher.waiting[number] = Request(tuple(prompt.token_ids), seed), sampling
            self.by_request[number], group.samples[number] = group, []
        return group

    def _work_until(self, is_done: Callable[[], bool]) -> None:
        """Slices are under way when it returns, so the engines work while the loop computes the advantages."""
        while True:
            self.pool.before_sampling()
            self._start_work()
            if is_done():
                return
            self._wait_for_work()

    def _start_work(self) -> bool:
        """Returns whether the engines or the rewards have any."""
        self.dispatcher.start_slices()
        if self.scoring and self.scoring.done():
            self.scoring.result()  # which raises what scoring raised
            self.scoring = None
        if self.unscored and not self.scoring:
            step = min(each.step for each in self.unscored)  # a reward may ask for the step, so a call has only one's
            ended = [each for each in self.unscored if each.step == step]
            self.unscored = [each for each in self.unscored if each.step != step]
            in_context = contextvars.copy_context().run  # which says whose run a warning belongs to
            self.scoring = self.scoring_thread.submit(in_context, self._score_ended, step, ended)
        return bool(self.dispatcher.calls or self.scoring)

    def _wait_for_work(self) -> None:
        if self.dispatcher.calls:
            for number, samples in self.dispatcher.finish_slices().items():
                group = self.by_request.pop(number)
                group.samples[number] = samples
                self.unscored += [group] if group.is_drawn else []
        elif self.scoring:
            wait([self.scoring], SLICE_SECONDS)

    def _score_ended(self, step: int, ended: list[PendingGroup]) -> None:
        share = Fraction(len(ended), self.train.prompts_per_step)
        groups = self.scorer.score(_samples_of(ended), step - 1, self.control, share)
        for each, group in zip(ended, groups, strict=True):
            each.scored = group

    def _lags(self, batch: RolloutBatch) -> Iterator[tuple[int, int]]:
        """For each span of tokens in the batch, the steps by which its weights are behind, and its length.

        A step that is skipped leaves the weights as they are, so it adds no lag.
        """
        for rollout in (each for group in batch.groups for each in (*group.rollouts, group.greedy) if each):
            for version, tokens in rollout.sample.version_spans:
                yield self.step - self.latest_step.get(version, version + 1), tokens


def _samples_of(groups: list[PendingGroup]) -> UnscoredGroups:
    prompts, seeds = [each.prompt for each in groups], [each.seed for each in groups]
    by_kind = zip(*(each.samples.values() for each in groups), strict=True)
    samples, *greedy = (UnscoredGroups(prompts, seeds, drawn) for drawn in by_kind)
    return replace(samples, greedy=greedy[0]) if greedy else samples
