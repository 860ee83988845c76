"""What RL and the supervised warm-up do around their steps: saving, evaluating, resuming and failing safely."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from grpo.cluster.timeline import span
from grpo.config.sections import LoggingSettings
from grpo.config.training import TrainSettings
from grpo.errors import ActorError, RunError, is_disk_full, logger
from grpo.learner.actors import LearnerActors
from grpo.learner.learner import Learner
from grpo.rollout.evaluation import Evaluator
from grpo.rollout.groups import sample_rows, thinned
from grpo.rollout.passing import pass_rates
from grpo.runs.checkpoints import Checkpoint, RunState
from grpo.runs.folder import RunFolder
from grpo.runs.interrupts import Interrupts
from grpo.runs.progress import Display
from grpo.runs.saver import Saver
from grpo.runs.terminal import say
from grpo.sync.check import SyncCheck
from grpo.sync.weights import WeightSync
from grpo.types import StepResult


class PhaseTimer:
    """Shows the current phase on the display and in the timeline, and adds up each phase's seconds in a step."""

    def __init__(self, display: Display, unfinished: Callable[[], int]) -> None:
        self.display, self.unfinished = display, unfinished
        self.start_step()

    def start_step(self) -> None:
        self.step_start = time.perf_counter()
        self.seconds = {"time/sample": 0.0, "time/reward": 0.0, "time/sync": 0.0}

    @contextlib.contextmanager
    def phase(self, name: str, announce: bool = False) -> Iterator[None]:
        self.display.phase(name, announce, self.unfinished)
        with span(name):
            yield

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with self.phase(name):
            yield
        self.seconds[f"time/{name}"] += time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        return {"time/step": time.perf_counter() - self.step_start} | self.seconds


@dataclass
class LoopParts:
    """What every loop is built with."""

    train: TrainSettings
    logging: LoggingSettings
    learner: LearnerActors
    sync: WeightSync
    sync_check: SyncCheck
    evaluator: Evaluator
    saver: Saver
    folder: RunFolder
    display: Display
    timer: PhaseTimer
    interrupts: Interrupts


@dataclass
class Loop(LoopParts):
    def __post_init__(self) -> None:
        self.logs = self.folder.logs
        self.state = RunState(0, [], weights_version=0)  # after the last whole step
        self.update_unrecorded = False  # whether an update has begun that `state` does not count yet
        self.skipped_in_a_row = 0

    def run(self, after_step: Callable[[dict[str, Any]], bool]) -> None:
        """`after_step` is given each step's metrics, and returns whether to end the run there."""
        with self.saving_on_failure():
            ends = self.runs_out_of_prompts()  # a resumed run may have none left
            self.save_and_evaluate(ends)
            while not ends and (step := self.state.step + 1) <= self.train.steps:
                with span(f"step {step}"):
                    self.step(step)
                ends = after_step(self.logs.metrics[-1]) or self.runs_out_of_prompts()
                self.save_and_evaluate(ends)

    def step(self, step: int) -> None:
        raise NotImplementedError

    def runs_out_of_prompts(self) -> bool:
        return False

    def stop_sampling(self) -> None:
        """After the last step."""

    def is_evaluated(self, step: int, is_last: bool) -> bool:
        return self.evaluator.is_due(step, is_last)

    def advance(self, state: RunState, result: StepResult) -> None:
        """Counts a step that has been logged."""
        self.state, self.update_unrecorded = state, False
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.skipped else 0
        self.display.step(state.step, self.logs.metrics[-1])

    def check_skipped(self, fix: str) -> None:
        if self.skipped_in_a_row >= (limit := self.train.max_skipped_steps):
            raise RunError(
                f"The loss or the gradient was not finite in {limit} steps in a row (train.max_skipped_steps). None of "
                f"those updates was applied. {fix}"
            )

    def resume(self, checkpoint: Checkpoint) -> None:
        self.display.phase("loading the checkpoint", announce=True)
        self.state = checkpoint.state
        self.sync.on_learner(Learner.load, checkpoint.path, self.state.step)
        self.skipped_in_a_row = len(list(takewhile(lambda row: row["skipped"], reversed(self.logs.metrics))))
        self.saver.prune()

    def save_and_evaluate(self, ends_early: bool = False) -> None:
        """Does what is due after a step. It is safe to repeat, which is how a resume finishes what a kill cut off."""
        step = self.state.step
        is_last = ends_early or step == self.train.steps
        if is_last or self.saver.is_due(step):  # first, so that a failing evaluation loses nothing
            with self.timer.phase("saving", announce=step > 0), self.interrupts.deferred():
                self.saver.save(self.state)
                if is_last:
                    self.saver.save_model(step)
        if is_last:
            self.stop_sampling()
        if self.is_evaluated(step, is_last) and not any(row["step"] == step for row in self.logs.evaluations[-1:]):
            self.evaluate(step)

    def evaluate(self, step: int) -> None:
        start = time.perf_counter()
        with self.timer.phase("evaluating", announce=True):
            metrics, groups = self.evaluator.run(step, self.sync)
        with self.interrupts.deferred():
            rows = sample_rows(thinned(groups, self.logging.samples_prompts), self.logs.secrets)
            self.logs.add_evaluation(step, metrics, rows, pass_rates(self.evaluator.settings, groups))
            self.folder.count_seconds("eval", start)
            self.display.evaluation(step, metrics)
            self.saver.keep_if_best(self.state)

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # After a step that was not finite, saving could prune a good checkpoint.
            is_sound = self.state.step > 0 and not self.skipped_in_a_row and not self.update_unrecorded
            if is_sound and not self.interrupts.forced and not is_disk_full(error):
                say(f"Saving step {self.state.step}. A further signal exits at once.")
                try:
                    self.sync.pool.kill_workers()  # or they would go on sampling, and compete with the save
                    self.saver.save(self.state)
                except (ActorError, OSError) as another:  # it must not hide the first error
                    logger.warning(f"step {self.state.step} could not be saved: {another}")
            raise
