"""Each step's batch: drawn and scored when it is needed, or up to `max_staleness` steps before."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from grpo.batching import fill_batch
from grpo.data.order import Stream
from grpo.plan import Plan
from grpo.rollouts import Group, draw, score
from rollout_workers.errors import WorkerBehindError
from rollout_workers.pool import Pool


@dataclass(frozen=True)
class Drawn:
    groups: list[Group]
    replaced: list[Group]  # by dynamic sampling
    lag: int  # the steps between the weights that drew it and those that learn from it
    positions: list[int]  # in the data afterwards


class Supply:
    def __init__(self, plan: Plan, pool: Pool, timed: Callable[[str], AbstractContextManager[None]]) -> None:
        self.plan, self.config, self.pool, self.timed = plan, plan.config, pool, timed
        weights = [share.source.weight for share in plan.train]
        self.prompts = Stream(
            [share.prompts for share in plan.train], weights, plan.config.train.seed, plan.config.data.shuffle
        )
        self._waiting: dict[int, Drawn] = {}

    def take(self, step: int) -> Drawn:
        return self._waiting.pop(step, None) or self._draw(step, lag=0)

    def work_ahead(self, step: int) -> None:
        """While the learner takes that step. No batch is drawn for one that is further off, which is the bound."""
        for later in range(step + 1, min(step + self.config.max_staleness, self.config.train.steps) + 1):
            positions = list(self.prompts.positions)
            try:
                if later not in self._waiting:
                    with self.pool.keeping_weights():
                        self._waiting[later] = self._draw(later, lag=later - step)
            except WorkerBehindError:  # a new one, which can have weights only once the learner has done
                self.prompts.positions = positions
                return

    def _draw(self, step: int, lag: int) -> Drawn:
        config = self.config
        groups, replaced = fill_batch(config.algorithm, config.train.prompts_per_step, partial(self._roll_out, step))
        return Drawn(groups, replaced, lag, list(self.prompts.positions))

    def _roll_out(self, step: int, count: int, retry: int) -> list[Group]:
        """Draws and scores a group for each of the next `count` prompts."""
        plan, prompts = self.plan, self.prompts.take(count)
        stream = (self.config.train.seed, *(("retry", step, retry) if retry else ("train", step)))
        with self.timed("sample"):
            samples = draw(self.pool, prompts, plan.sampling, *stream)
        with self.timed("reward"):
            return score(plan, prompts, samples, step - 1, *stream, control=self.config.control)
