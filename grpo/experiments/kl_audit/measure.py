"""Starts a run's processes again, and has its learner sketch the gradients on new batches from a checkpoint."""

import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from grpo.config.algorithm import AlgorithmSettings, DynamicSamplingSettings
from grpo.config.data import CurriculumSettings
from grpo.config.schema import Config
from grpo.data.order import derive_seed
from grpo.errors import InputError, RunError, logger, public_errors
from grpo.experiments.kl_audit.findings import Measurement, is_at_reference
from grpo.experiments.kl_audit.source import MIN_BATCHES, Source
from grpo.experiments.kl_audit.terms import probes_for
from grpo.learner.checkpoint import SCALARS
from grpo.learner.learner import Learner
from grpo.learner.probes import Sketches
from grpo.loop import PhaseTimer
from grpo.objective.kl import next_beta
from grpo.preflight.checks import check_shared, fingerprints
from grpo.preflight.plan import make_plan
from grpo.preflight.types import Plan
from grpo.processes import evaluating, training_processes
from grpo.rollout.batches import BatchSource
from grpo.runs.checkpoints import Checkpoint
from grpo.runs.fingerprints import same_content
from grpo.runs.progress import Display
from grpo.runs.resume import pinned_revisions
from grpo.runs.terminal import say
from grpo.stages import make_batches, make_sync_check
from grpo.sync.check import SyncCheck
from grpo.sync.pool import PoolCache
from rewards.user_code import UserCode

# Unless their number is given, a checkpoint gets as many batches as end within this time, up to the limit.
SECONDS, MOST_BATCHES = 540, 64


def measure(source: Source, code: UserCode, display: Display, count: int | None) -> list[Measurement]:
    """Later checkpoints get as many batches as the first that has left the reference."""
    plan, found = _plan(source, code, display), []
    say(f"Auditing {source.run}: {plan.summary()}")
    display.phase("starting Ray and loading the model", announce=True)
    with public_errors(started=True), _auditor(source, plan, display) as auditor:
        for checkpoint in source.checkpoints:
            found.append(auditor.measure(checkpoint, count))
            if len(found[-1].batches) >= MIN_BATCHES:
                count = len(found[-1].batches)
    return found


def _plan(source: Source, code: UserCode, display: Display) -> Plan:
    plan = make_plan(_on_policy(source.config), code, training=True, revisions=pinned_revisions(source.facts, []))
    plan = replace(plan, teacher=None)  # it has added its stop tokens, and is in none of the gradients
    display.phase("fetching the weights", announce=not all(model.is_local for model in plan.models))
    for model in plan.models:
        model.fetch_weights()
    check_shared(plan, source.run)
    before, now = source.facts.get("fingerprints", {}), fingerprints(plan)
    changed = [key for key in now if key in before and not same_content(before[key], now[key])]
    if models := [key for key in changed if key.startswith("model.")]:
        raise InputError(
            f"{models[0]} has other weights than when the run began, so the run's reference is lost. Restore them, or "
            f"add {models[0]}=FOLDER if they have moved."
        )
    if changed:
        logger.warning(f"the content of {', '.join(changed)} is not as it was in the run. The audit takes it as it is.")
    return plan


def _on_policy(config: Config) -> Config:
    """Nothing may choose among the samples, or draw them with older weights. And the reference is always loaded."""
    kl = config.algorithm.kl.model_copy(update={"measure": "exact"})
    return config.model_copy(
        update={
            "algorithm": config.algorithm.model_copy(update={"kl": kl, "dynamic_sampling": DynamicSamplingSettings()}),
            "data": config.data.model_copy(update={"curriculum": CurriculumSettings(), "shuffle": True}),
            "rollout": config.rollout.model_copy(update={"in_flight": False}),
            "max_staleness": 0,
        }
    )


@dataclass
class Auditor:
    config: Config
    batches: BatchSource
    check: SyncCheck
    display: Display

    def measure(self, checkpoint: Checkpoint, count: int | None) -> Measurement:
        step, algorithm, found = checkpoint.state.step, self._algorithm_at(checkpoint), list[Sketches]()
        self.display.phase(f"loading step {step}", announce=True)
        self.check.sync.on_learner(Learner.load, checkpoint.path, step)
        self.check.push_and_probe(step, "The sync of the checkpoint's weights failed.")
        first = time.perf_counter()
        while len(found) < (count or MOST_BATCHES):
            found.append(self._measure_batch(algorithm, step, len(found)))
            now = time.perf_counter()
            say(f"step {step}: batch {len(found)}{f'/{count}' if count else ''}, {now - self.display.started:.0f} s")
            if all(map(is_at_reference, found)):
                break
            next_end = now + (now - first) / len(found) - self.display.started
            if not count and len(found) >= MIN_BATCHES and next_end > SECONDS:
                break
        return Measurement(step, algorithm, found)

    def _algorithm_at(self, checkpoint: Checkpoint) -> AlgorithmSettings:
        algorithm, kl = self.config.algorithm, self.config.algorithm.kl
        beta = next_beta(kl, kl.beta, 0.0, checkpoint.state.step, self.config.train.steps)
        if kl.target is not None:
            beta = json.loads((checkpoint.path / SCALARS).read_bytes())["beta"]
        return algorithm.model_copy(update={"kl": kl.model_copy(update={"beta": beta})})

    def _measure_batch(self, algorithm: AlgorithmSettings, step: int, number: int) -> Sketches:
        """Batches that followed each other in the data would share no prompt, and so would not be independent."""
        sync, seed = self.check.sync, self.config.train.seed
        self.batches.prompts.move_to([derive_seed(seed, "audit", number) % 2**32])
        train = self.config.train.model_copy(update={"seed": derive_seed(seed, "audit", step, number)})
        groups = replace(self.batches, train=train).next(step + 1).for_learner
        if not any(trajectory.length for group in groups for trajectory in group.trajectories):
            raise RunError("Every episode of a batch was lost before its first turn. Try the run with `grpo check`.")
        self.display.phase("measuring the gradients")
        probes = probes_for(algorithm, groups)
        found = sync.on_learner(Learner.probe, sync.learner.share(groups), probes, derive_seed(seed, "sketch"))
        self.check.check_gap(found.metrics["logprob_gap"], step)
        return found


@contextlib.contextmanager
def _auditor(source: Source, plan: Plan, display: Display) -> Iterator[Auditor]:
    config, spec = plan.config, plan.warmed_up_spec(source.warmed_up) if source.warmed_up else plan.learner_spec
    logs = Path(tempfile.mkdtemp(prefix="grpo-audit-"))  # it is kept after a failure, whose message names it
    with training_processes(plan, spec, logs, PoolCache()) as sync, evaluating(plan, sync.pool, sync) as evaluator:
        batches = make_batches(plan, evaluator, PhaseTimer(display, sync.pool.unfinished), source.facts)
        yield Auditor(config, batches, make_sync_check(plan, config, sync), display)
    shutil.rmtree(logs)
