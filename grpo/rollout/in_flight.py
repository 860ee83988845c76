"""The scheduler's policy for `rollout.in_flight`: the engines draw one stream of groups, across weight updates.

Steps take their groups from the stream in the order of the data, however long each took. So short samples are not
favoured, none is dropped, and a checkpoint needs only a position in the data. The stream is never more than
`max_staleness` batches ahead of the step, and that is what bounds the lag of every token.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from statistics import fmean

from grpo.cluster.actors import Call
from grpo.data.order import derive_seed
from grpo.errors import StaleSampleError
from grpo.rollout.batches import BatchSource, RolloutBatch
from grpo.rollout.groups import Group
from grpo.rollout.scheduler import SLICE_SECONDS, Job
from grpo.types import Metrics, StepResult


@dataclass
class PendingGroup:
    """A prompt that has been taken from the data, and that no step has taken yet."""

    group: Group
    jobs: list[Job]  # that of its rollouts, and with the `greedy` baseline another
    step: int  # the one that will take it, unless dynamic sampling takes it sooner
    positions: list[int]  # these two are the position in the data after this prompt
    skipped: list[int]
    scoring: Future[None] | None = None

    @property
    def is_drawn(self) -> bool:
        return not any(job.left for job in self.jobs)


@dataclass
class InFlightBatches(BatchSource):
    """The engines and the rewards are given work whenever the loop waits here, for a batch or for the learner."""

    def __post_init__(self) -> None:
        self.scheduler = self.sampler.scheduler
        self.pending: list[PendingGroup] = []  # in the order of the data
        self.scoring: Future[None] | None = None
        self.scoring_thread = ThreadPoolExecutor(1, "scoring")  # so that no engine waits for a reward
        self.step = 0
        self.latest_step: dict[int, int] = {}  # for each version, the last step whose old policy it was

    def next(self, step: int) -> RolloutBatch:
        pool = self.scheduler.pool
        self.step = self.latest_step[pool.version] = step
        pool.restarts.clear()
        batch = self._make(step)
        if (lag := max((lag for lag, _ in self._lags(batch)), default=0)) > self.max_staleness:
            raise StaleSampleError(
                f"The batch of step {step} has a token from weights that are {lag} steps behind, and max_staleness is "
                f"{self.max_staleness}. A rollout worker missed a weight sync: see the logs in {pool.options.logs}"
            )
        curriculum = batch.curriculum and replace(batch.curriculum, skipped=self.last_taken.skipped)
        return replace(batch, lag=lag, data_positions=self.last_taken.positions, curriculum=curriculum)

    def sample_ahead(self, step: int, learning: Sequence[Call[StepResult]] = ()) -> None:
        """Returns as soon as the learner has ended. A lost worker is replaced by the sync that follows."""
        import ray

        self._work_until(lambda: bool(ray.wait([call.ref for call in learning], timeout=0)[0]), may_prepare=False)
        self.scheduler.settle()  # so that the next turns are divided among all the workers

    def stop(self) -> None:
        super().stop()
        self.scoring_thread.shutdown()

    def metrics(self, batch: RolloutBatch) -> Metrics:
        lags, tokens = zip(*list(self._lags(batch)) or [(0, 1)], strict=True)  # every episode may have been lost
        return super().metrics(batch) | {"staleness/mean_lag": fmean(lags, tokens)}

    def _scored_groups(self, step: int, count: int, seed_key: tuple[object, ...]) -> list[Group]:
        """The next groups of the stream, for a batch or for dynamic sampling. They have their seeds already."""
        size = self.train.prompts_per_step
        ahead = min(self.max_staleness, self.train.steps - step) * size
        for place in range(len(self.pending), count + ahead):
            self.pending.append(self._begin_next(step + max(0, 1 + (place - count) // size)))
        taken = self.pending[:count]
        with self.timed("sample"):
            self._work_until(lambda: all(each.is_drawn for each in taken))
        with self.timed("reward"):  # most were scored as they ended
            self._work_until(lambda: all(each.scoring and each.scoring is not self.scoring for each in taken))
        self.pending, self.last_taken = self.pending[count:], taken[-1]
        return [each.group for each in taken]

    def _begin_next(self, step: int) -> PendingGroup:
        # Without dynamic sampling, this is the seed that the prompt has in an on-policy run.
        steps_before, index = divmod(sum(self.prompts.positions), self.train.prompts_per_step)
        (prompt,), seed = self.prompts.take(1), derive_seed(self.train.seed, "train", steps_before + 1, index)
        group, *jobs = self.sampler.begin(prompt, seed, self.sampling)
        if self.algorithm.needs_greedy_sample:
            greedy, job = self.sampler.begin(prompt, seed, self.greedily)
            group.greedy, jobs = greedy.rollouts[0], [*jobs, job]
        return PendingGroup(group, jobs, step, list(self.prompts.positions), list(self.prompts.skipped))

    def _work_until(self, is_done: Callable[[], bool], may_prepare: bool = True) -> None:
        """Slices are under way when it returns, so the engines work while the loop computes the advantages."""
        while True:
            is_sampling = self.scheduler.start(may_prepare)
            self._start_scoring()
            if is_done() or not (is_sampling or self.scoring or may_prepare):
                return
            if is_sampling:
                self.scheduler.wait()
            elif self.scoring:
                wait([self.scoring], SLICE_SECONDS)

    def _start_scoring(self) -> None:
        if self.scoring and self.scoring.done():
            self.scoring.result()  # which raises what scoring raised
            self.scoring = None
        if not self.scoring and (ended := [each for each in self.pending if each.is_drawn and not each.scoring]):
            ended = [each for each in ended if each.step == ended[0].step]  # a reward may ask for the step
            share = Fraction(len(ended), self.train.prompts_per_step)
            score = partial(self.scorer.score, [each.group for each in ended], ended[0].step - 1, self.control, share)
            self.scoring = self.scoring_thread.submit(contextvars.copy_context().run, score)  # for the run's warnings
            for each in ended:
                each.scoring = self.scoring

    def _lags(self, batch: RolloutBatch) -> Iterator[tuple[int, int]]:
        """For each span of tokens in the batch, the steps by which its weights are behind, and its length.

        A step that is skipped leaves the weights as they are, so it adds no lag.
        """
        for rollout in (each for group in batch.groups for each in (*group.rollouts, group.greedy) if each):
            for version, tokens in rollout.version_spans:
                yield self.step - self.latest_step.get(version, version + 1), tokens
