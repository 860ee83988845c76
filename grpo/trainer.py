"""The training loop. Start reading at `Trainer.step`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import Tensor

from grpo.cluster.actors import Call
from grpo.cluster.timeline import span
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.schema import LoggingSettings
from grpo.config.training import TrainSettings
from grpo.errors import ActorError, RunError, is_disk_full, logger
from grpo.learner.actors import LearnerActors
from grpo.learner.learner import Learner
from grpo.rollout.batches import BatchSource, RolloutBatch, compute_advantages
from grpo.rollout.evaluation import Evaluator
from grpo.rollout.groups import sample_rows, thinned
from grpo.runs.checkpoints import Checkpoint, RunState
from grpo.runs.folder import RunFolder
from grpo.runs.interrupts import Interrupts
from grpo.runs.progress import Display, Health
from grpo.runs.saver import Saver
from grpo.runs.terminal import say
from grpo.sync.check import SyncCheck
from grpo.sync.weights import WeightSync
from grpo.types import Metrics, StepResult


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
class Trainer:
    train: TrainSettings
    algorithm: AlgorithmSettings
    logging: LoggingSettings
    batches: BatchSource
    learner: LearnerActors
    sync: WeightSync
    sync_check: SyncCheck
    evaluator: Evaluator
    saver: Saver
    folder: RunFolder
    display: Display
    timer: PhaseTimer
    interrupts: Interrupts

    def __post_init__(self) -> None:
        self.logs, self.health = self.folder.logs, Health()
        self.state = RunState(0, list(self.batches.prompts.positions), weights_version=0)  # after the last whole step
        self.update_unrecorded = False  # whether an update has begun that `state` does not count yet
        self.skipped_in_a_row = 0
        self.deferred_error: BaseException | None = None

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
        self.timer.start_step()
        batch = self.batches.next(step)
        advantages = compute_advantages(self.algorithm, batch.for_learner)
        with self.interrupts.deferred():  # an update cannot be taken back, so Ctrl-C waits for the end of the step
            result = self.update(step, batch, advantages)
            gaps = self.sync_check.check_batch(result, batch.lag, step)
            try:
                gaps |= self.sync_weights(step, result)
            finally:  # the update counts, and can be saved, even if the sync fails
                self.record(step, batch, result, gaps)
        self.check_health()

    def update(self, step: int, batch: RolloutBatch, advantages: Tensor) -> StepResult:
        self.sync.make_room_for_learner()
        self.update_unrecorded = True
        calls = self.learner.start(Learner.step, self.learner.share(batch.for_learner), advantages, step)
        self.sample_ahead(step, calls)
        with self.timer.phase("learn"):
            return self.learner.wait(calls)[0]

    def sample_ahead(self, step: int, learning: list[Call[StepResult]]) -> None:
        """If the policy allows any. An error or a first Ctrl-C waits, so that the update can be finished and saved."""
        self.display.phase("learn", unfinished=self.timer.unfinished)
        try:
            with self.interrupts.allowed(), self.sync.paused():
                self.batches.sample_ahead(step, learning)
        except (Exception, KeyboardInterrupt) as error:
            if self.interrupts.forced:
                raise
            self.deferred_error = error

    def sync_weights(self, step: int, result: StepResult) -> Metrics:
        if self.deferred_error:
            raise self.deferred_error
        with self.timer.timed("sync"):
            if result.needs_sync:
                self.sync.push(version=step)
            return self.sync_check.check_sync(step)

    def record(self, step: int, batch: RolloutBatch, result: StepResult, gaps: Metrics) -> None:
        times = {"time/learn": result.seconds} | self.timer.metrics()
        rows = batch.sample_rows(self.logs.secrets, self.logging.samples_prompts)
        metrics = self.batches.metrics(batch) | result.metrics | gaps | times
        self.logs.add_step(step, metrics, rows if self.logging.saves_samples(step) else [])
        version = step if result.needs_sync else self.state.weights_version
        self.state, self.update_unrecorded = RunState(step, batch.data_positions, version, batch.curriculum), False
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.skipped else 0
        self.display.step(step, self.logs.metrics[-1])

    def check_health(self) -> None:
        for warning in self.health.warnings(self.logs.metrics):
            logger.warning(warning)
        if self.skipped_in_a_row >= (limit := self.train.max_skipped_steps):
            raise RunError(
                f"The loss or the gradient was not finite in {limit} steps in a row (train.max_skipped_steps). None of "
                "those updates was applied. Lower train.learning_rate, or the size or weights of the rewards."
            )

    def runs_out_of_prompts(self) -> bool:
        ends = self.batches.is_exhausted and not self.batches.buffer and self.state.step < self.train.steps
        if ends:
            say(f"The curriculum has left too few prompts for a step, so the run ends after step {self.state.step}.")
        return ends

    def resume(self, checkpoint: Checkpoint) -> None:
        self.display.phase("loading the checkpoint", announce=True)
        self.state = checkpoint.state
        self.sync.on_learner(Learner.load, checkpoint.path, self.state.step)
        self.sync_check.push_and_probe(self.state.weights_version, "The sync of the checkpoint's weights failed.")
        self.batches.resume(self.state)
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
            self.batches.stop()
        is_logged = any(row["step"] == step for row in self.logs.evaluations[-1:])
        if self.evaluator.is_due(step, is_last) and not is_logged:
            start = time.perf_counter()
            with self.timer.phase("evaluating", announce=True):
                metrics, groups = self.evaluator.run(step, self.sync)
            with self.interrupts.deferred():
                rows = sample_rows(thinned(groups, self.logging.samples_prompts), self.logs.secrets)
                self.logs.add_evaluation(step, metrics, rows)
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
