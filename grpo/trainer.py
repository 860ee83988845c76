"""The training loop."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from grpo.cluster.actors import Call
from grpo.cluster.timeline import span
from grpo.errors import ActorError, is_disk_full
from grpo.learner.group import LearnerGroup
from grpo.preflight.plan import Plan
from grpo.rollout.batches import Drawn, Supply, for_learner, shaping_metrics
from grpo.rollout.evaluation import run_evaluation
from grpo.rollout.groups import describe, each_source
from grpo.rollout.pool import Pool
from grpo.rollout.sync_check import WeightSync, has_new_weights
from grpo.runs.checkpoints import Checkpoint, RunState
from grpo.runs.folder import RunFolder
from grpo.runs.health import Health, check_skipped
from grpo.runs.interrupts import Interrupts
from grpo.runs.progress import Display
from grpo.runs.saving import Saver
from grpo.runs.terminal import say

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, plan: Plan, pool: Pool, learner: LearnerGroup, folder: RunFolder, display: Display, interrupts: Interrupts
    ) -> None:
        self.plan, self.pool, self.learner, self.display, self.interrupts = plan, pool, learner, display, interrupts
        self.config, self.folder, self.logs, self.saver = plan.config, folder, folder.logs, Saver(plan, learner, folder)
        self.sync = WeightSync(pool, learner, plan)
        self.supply = Supply(plan, pool, self.timed)
        self.state = RunState(0, list(self.supply.prompts.positions), weights_version=0)  # after the last finished step
        self.learner_is_ahead = False  # of that state
        self.health, display.unfinished = Health(), pool.unfinished
        self.times: dict[str, float] = {}

    def run(self, after_step: Callable[[dict[str, Any]], bool]) -> None:
        """`after_step` is given the step's metrics, and says whether to end the run there."""
        with self.saving_on_failure():
            self.save_and_evaluate()
            for step in range(self.state.step + 1, self.config.train.steps + 1):
                with span(f"step {step}"):
                    self.step(step)
                ends = after_step(self.logs.metrics[-1])
                self.save_and_evaluate(ends)
                if ends:
                    break

    def step(self, step: int) -> None:
        start, self.times = time.perf_counter(), dict.fromkeys(("time/sample", "time/reward", "time/sync"), 0.0)
        batch = self.supply.take(step)  # samples and rewards
        with self.interrupts.held():  # an update cannot be taken back, so the step is finished first
            learning = self.start_learning(step, batch)
            failure = self.work_ahead(step) if self.config.max_staleness else None
            with self.phase("learn"):
                learned = self.learner.wait(learning)[0]
            self.sync.check_batch(learned, batch.lag, step)
            try:
                if failure:
                    raise failure
                with self.timed("sync"):
                    self.sync.after_step(learned, step)
            finally:  # what was learned can be saved even if no worker takes it
                self.record(step, batch, learned | {"time/step": time.perf_counter() - start})
        for warning in self.health.warnings(self.logs.metrics):
            logger.warning(warning)
        check_skipped(self.logs.metrics, self.config.train.max_skipped_steps)

    def start_learning(self, step: int, batch: Drawn) -> list[Call]:
        groups = [for_learner(self.config.algorithm, g, self.plan.sampling.max_new_tokens) for g in batch.groups]
        self.pool.make_room()
        self.learner_is_ahead = True
        return self.learner.start("timed_step", groups, step)

    def work_ahead(self, step: int) -> BaseException | None:
        """A failure or a first signal is returned, so that the learner's step can be finished before it is raised."""
        try:
            with self.interrupts.allowed():
                self.supply.work_ahead(step)
        except (Exception, KeyboardInterrupt) as error:
            if self.interrupts.forced:
                raise
            return error
        return None

    def record(self, step: int, batch: Drawn, learned: dict[str, float]) -> None:
        groups, replaced = batch.groups, batch.replaced
        sampled = describe(groups + replaced)
        if len(self.plan.train) > 1:
            sampled |= each_source(groups + replaced, describe)
        shaping = shaping_metrics(self.config.algorithm, groups, replaced, self.plan.sampling.max_new_tokens)
        self.logs.add_step(step, sampled | shaping | learned | self.times, groups, replaced)
        version = step if has_new_weights(learned) else self.state.weights_version
        self.state, self.learner_is_ahead = RunState(step, batch.positions, version), False
        self.display.step(step, self.logs.metrics[-1])

    def start(self, checkpoint: Checkpoint | None) -> None:
        if reason := self.learner.run("no_packing_reason"):
            logger.warning(f"this model is trained one sample at a time, without prefix sharing, because {reason}.")
        with self.phase("testing the weight sync", announce=True):
            self.sync.self_test()
        if checkpoint:
            self.display.phase("loading the checkpoint", announce=True)
            self.learner.run("load", str(checkpoint.path), checkpoint.state.step)
            self.sync.push_and_probe(checkpoint.state.weights_version, "The sync of the checkpoint's weights failed.")
            self.state = checkpoint.state
            self.supply.prompts.move_to(checkpoint.state.positions)
            self.saver.save(self.state)  # which only prunes

    def save_and_evaluate(self, ends_early: bool = False) -> None:
        """What is due after a step. It can be done again, which is how a resume finishes what a kill cut off."""
        step, is_last = self.state.step, ends_early or self.state.step == self.config.train.steps
        if is_last or _due(step, self.config.checkpoint.every):  # first, so that a failing evaluation loses nothing
            with self.phase("saving", announce=step > 0), self.interrupts.held():
                self.saver.save(self.state)
                if is_last:
                    self.saver.save_model(step)
        is_logged = any(row["step"] == step for row in self.logs.evaluations[-1:])
        if self.plan.held_out and not is_logged and (is_last or step == 0 or _due(step, self.config.eval.every)):
            start = time.perf_counter()
            with self.phase("evaluating", announce=True):
                metrics, groups = run_evaluation(self.plan, self.pool, step, self.learner)
            with self.interrupts.held():
                self.logs.add_evaluation(step, metrics, groups)
                self.folder.count_seconds("eval", start)
                self.display.evaluation(step, metrics)
                self.saver.keep_if_best(self.state)

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Weights that give no finite gradient must not push a sound checkpoint out.
            is_sound = self.logs.metrics and not self.logs.metrics[-1]["skipped"] and not self.learner_is_ahead
            if is_sound and not self.interrupts.forced and not is_disk_full(error):
                say(f"Saving step {self.state.step}. A further signal exits at once.")
                try:
                    self.pool.roster.halt()  # or it would go on sampling, and compete with the save
                    self.saver.save(self.state)
                except (ActorError, OSError) as another:  # it must not hide the first
                    logger.warning(f"step {self.state.step} could not be saved: {another}")
            raise

    @contextlib.contextmanager
    def phase(self, name: str, announce: bool = False) -> Iterator[None]:
        self.display.phase(name, announce)
        with span(name):
            yield

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with self.phase(phase):
            yield
        self.times[f"time/{phase}"] += time.perf_counter() - start


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
