"""The two stages of a run, the warm-up and RL. Each starts a learner of its own, and builds and runs its loop."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from grpo.config.schema import Config
from grpo.data.order import PromptOrder
from grpo.errors import logger
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.loop import Loop, LoopParts, PhaseTimer
from grpo.preflight.types import Plan
from grpo.processes import evaluating, training_processes
from grpo.rollout.batches import BatchSource
from grpo.rollout.curriculum import Curriculum
from grpo.rollout.evaluation import Evaluator
from grpo.rollout.in_flight import InFlightBatches
from grpo.rollout.worked import WorkedBatches
from grpo.runs.folder import WARM_UP, RunFolder
from grpo.runs.interrupts import Interrupts
from grpo.runs.progress import Display
from grpo.runs.resume import Resume
from grpo.runs.saver import Saver
from grpo.sync.check import SyncCheck
from grpo.sync.pool import PoolCache
from grpo.sync.weights import WeightSync
from grpo.trainer import Trainer
from grpo.warm_up import WarmUp

AfterStep = Callable[[dict[str, Any]], bool]


class Sharing:
    """What a run does by itself. The runs of an ablation share these two."""

    def evaluate_start(self, loop: Loop) -> None:
        """Is called just before a loop, which makes its evaluation at step 0 if this has not."""

    def warm_up(self, loop: WarmUp, run: Callable[[], None]) -> None:
        run()


@dataclass
class Stages:
    plan: Plan
    display: Display
    interrupts: Interrupts
    pools: PoolCache  # the rollout workers stay from one stage to the next
    sharing: Sharing

    def __post_init__(self) -> None:
        self.started = self.display.started  # when the current stage began to start

    def warm_up(self, resume: Resume, after_step: AfterStep, precedes_rl: bool = False) -> None:
        config, spec = self.plan.config.for_warm_up(), self.plan.warm_up_spec
        self.display.set_steps(config.train.steps, resume.step, "warm-up step")
        with self._parts(config, spec, resume.folder) as parts:
            if precedes_rl:  # which measures its drift from the warmed-up model
                settings = config.eval.model_copy(update={"drift": False})
                parts.evaluator = replace(parts.evaluator, settings=settings)
            loop = WarmUp(**vars(parts), spec=spec, worked=self._worked(after=0), precedes_rl=precedes_rl)
            samples = bool(self.plan.held_out) and not (precedes_rl and loop.logs.evaluations)
            self._begin(loop, resume, samples, has_other_weights=bool(self.plan.model.adapter))
            self.sharing.warm_up(loop, lambda: loop.run(after_step))
        self.started = time.perf_counter()

    def train(self, resume: Resume, stop_at: int | None, after_step: AfterStep) -> None:
        plan, folder = self.plan, resume.folder
        config = plan.config.with_steps(stop_at or plan.config.train.steps)
        self.display.set_steps(config.train.steps, resume.step)
        spec = plan.warmed_up_spec(folder.path / WARM_UP / "model") if config.warm_up_steps else plan.learner_spec
        with self._parts(config, spec, folder) as parts:
            batches = make_batches(plan, parts.evaluator, parts.timer, folder.facts)
            worked = self._worked(after=config.warm_up_steps) if spec.supervised_weight else None
            trainer = Trainer(**vars(parts), algorithm=config.algorithm, batches=batches, worked=worked)
            self._begin(
                trainer, resume, samples=True, has_other_weights=bool(plan.model.adapter or config.warm_up_steps)
            )
            trainer.run(after_step)

    def _begin(self, loop: Loop, resume: Resume, samples: bool, has_other_weights: bool) -> None:
        for notice in dict.fromkeys(chain(*loop.learner.wait(loop.learner.start(Learner.notices)))):
            logger.warning(notice)
        if samples:
            with loop.timer.phase("testing the weight sync", announce=True):
                loop.sync_check.self_test(has_other_weights)
        if resume.checkpoint:
            loop.resume(resume.checkpoint)
        loop.folder.count_seconds("start", self.started)
        self.sharing.evaluate_start(loop)

    @contextlib.contextmanager
    def _parts(self, config: Config, spec: LearnerSpec, folder: RunFolder) -> Iterator[LoopParts]:
        """Starts the processes."""
        plan = self.plan

        def write_checkpoint(path: Path) -> None:
            sync.on_learner(Learner.save, path)
            plan.model.save_beside_weights(path / "model", plan.sampling.stop_token_ids)

        with (
            training_processes(plan, spec, folder.path / "logs", self.pools) as sync,
            evaluating(plan, sync.pool, sync) as evaluator,
        ):
            yield LoopParts(
                train=config.train,
                logging=config.logging,
                learner=sync.learner,
                sync=sync,
                sync_check=make_sync_check(plan, config, sync),
                evaluator=evaluator,
                saver=Saver(config.checkpoint, folder, write_checkpoint),
                folder=folder,
                display=self.display,
                timer=PhaseTimer(self.display, sync.pool.unfinished),
                interrupts=self.interrupts,
            )

    def _worked(self, after: int) -> WorkedBatches:
        config = self.plan.config
        assert config.supervised
        size, seed = config.supervised.batch_size, config.train.seed
        return WorkedBatches(self.plan.worked.all, size, seed, config.data.shuffle, after)


def make_batches(plan: Plan, evaluator: Evaluator, timer: PhaseTimer, facts: dict[str, Any]) -> BatchSource:
    """`facts` is the run's run.json."""
    config = plan.config
    weights = [prompt_set.source.weight for prompt_set in plan.train]
    order = PromptOrder([each.trained_on for each in plan.train], weights, config.train.seed, config.data.shuffle)
    curriculum = None
    if config.data.curriculum.retire_above is not None:
        data = facts["fingerprints"]["data.train"]
        curriculum = Curriculum(config.data.curriculum, config.eval, order, config.train.prompts_per_step, data)
    return (InFlightBatches if config.rollout.in_flight else BatchSource)(
        prompts=order,
        sampler=evaluator.sampler,
        sampling=plan.sampling,
        scorer=evaluator.scorer,
        algorithm=config.algorithm,
        train=config.train,
        control=config.reward_control,
        max_staleness=config.max_staleness,
        has_several_sources=len(plan.train) > 1,
        timed=timer.timed,
        curriculum=curriculum,
    )


def make_sync_check(plan: Plan, config: Config, sync: WeightSync) -> SyncCheck:
    """`config` is that of the stage."""
    vocabulary, is_stale = min(len(plan.model.tokenizer), plan.model.config.vocab_size), config.max_staleness > 0
    return SyncCheck(sync, config.sync, plan.sampling.temperature, vocabulary, is_stale, plan.image_probe)
