"""Reinforcement learning. Start reading at `Trainer.step`. loop.py calls it, and saves and evaluates in between."""

from dataclasses import dataclass

from torch import Tensor

from grpo.cluster.actors import Call
from grpo.config.algorithm import AlgorithmSettings
from grpo.errors import logger
from grpo.learner.learner import Learner
from grpo.loop import Loop
from grpo.rollout.batches import BatchSource, RolloutBatch, compute_advantages
from grpo.rollout.worked import WorkedBatches
from grpo.runs.checkpoints import Checkpoint, RunState
from grpo.runs.progress import Health
from grpo.runs.terminal import say
from grpo.types import Metrics, StepResult


@dataclass
class Trainer(Loop):
    algorithm: AlgorithmSettings
    batches: BatchSource
    worked: WorkedBatches | None = None  # with `supervised.weight`

    def __post_init__(self) -> None:
        super().__post_init__()
        self.health = Health()
        self.deferred_error: BaseException | None = None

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
        examples = self.worked.at(step) if self.worked else ()
        calls = self.learner.start(Learner.step, self.learner.share(batch.for_learner), advantages, step, examples)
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
        self.advance(RunState(step, batch.data_positions, version, batch.curriculum), result)

    def check_health(self) -> None:
        for warning in self.health.warnings(self.logs.metrics):
            logger.warning(warning)
        self.check_skipped("Lower train.learning_rate, or the size or weights of the rewards.")

    def runs_out_of_prompts(self) -> bool:
        ends = self.batches.is_exhausted and not self.batches.buffer and self.state.step < self.train.steps
        if ends:
            say(f"The curriculum has left too few prompts for a step, so the run ends after step {self.state.step}.")
        return ends

    def stop_sampling(self) -> None:
        self.batches.stop()

    def resume(self, checkpoint: Checkpoint) -> None:
        super().resume(checkpoint)
        self.sync_check.push_and_probe(self.state.weights_version, "The sync of the checkpoint's weights failed.")
        self.batches.resume(self.state)
