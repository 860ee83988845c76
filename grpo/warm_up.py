"""The supervised warm-up. It samples nothing, so the engines get its weights only for an evaluation."""

from dataclasses import dataclass

from grpo.errors import logger
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.loop import Loop
from grpo.rollout.worked import WorkedBatches
from grpo.runs.checkpoints import RunState
from grpo.runs.progress import skipped


@dataclass
class WarmUp(Loop):
    spec: LearnerSpec
    worked: WorkedBatches
    precedes_rl: bool  # whose evaluation at step 0 is the one after the warm-up

    def step(self, step: int) -> None:
        self.timer.start_step()
        examples = self.learner.share(self.worked.at(step))
        with self.interrupts.deferred(), self.timer.phase("learn"):
            self.update_unrecorded = True
            result = self.sync.on_learner(Learner.supervised_step, examples, step)
            times = {"time/step": self.timer.metrics()["time/step"], "time/learn": result.seconds}
            self.logs.add_step(step, result.metrics | times, [])
            self.advance(RunState(step, [step * self.worked.size], weights_version=step), result)
        if warning := skipped(self.logs.metrics):
            logger.warning(warning)
        self.check_skipped("Lower supervised.learning_rate.")

    def is_evaluated(self, step: int, is_last: bool) -> bool:
        return super().is_evaluated(step, is_last) and not (self.precedes_rl and step)

    def evaluate(self, step: int) -> None:
        if step:
            with self.timer.phase("sync"):
                self.sync_check.push_and_probe(step, f"The sync of the weights of step {step} failed.")
        super().evaluate(step)
