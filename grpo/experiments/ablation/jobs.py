"""Checking every run of an ablation before the first starts. A run that has been checked is a Job."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo.cluster.placement import Machine
from grpo.config.rollout import ClusterSettings
from grpo.config.schema import Config
from grpo.errors import InputError, public_errors
from grpo.experiments.ablation.fork import WAY_OUT, has_own_steps
from grpo.experiments.ablation.runs import AblationFolder, PlannedRun, describe
from grpo.experiments.report.study import read_run
from grpo.fork import check_content, check_settings
from grpo.preflight.checks import run_facts
from grpo.preflight.memory import estimate, object_store_bytes, samples_bytes
from grpo.preflight.mended import mended_faults
from grpo.preflight.plan import make_plan
from grpo.preflight.types import Plan
from grpo.runs.folder import RunFolder
from grpo.runs.resume import Resume
from grpo.runs.secrets import start_user_code
from grpo.runs.terminal import say
from grpo.sync.pool import PoolSpec


@dataclass(frozen=True)
class Requirements:
    """What one run needs of the machines. It is known once the run has been planned."""

    pool: PoolSpec  # runs that agree in this can use the same rollout workers
    cores: int
    gpus: int
    memory: float  # an estimate in bytes, for a run without GPUs
    object_store: int  # for the weight sync
    facts: dict[str, Any]  # for run.json
    cluster: ClusterSettings
    machines: Sequence[Machine]
    samples: int = 0  # their bytes in the object store


@dataclass(frozen=True)
class Job:
    """A run that has been checked."""

    run: PlannedRun
    steps: int
    steps_done: int
    is_finished: bool
    requirements: Requirements | None  # unknown in a dry run, which fetches no weights
    needs_fork: bool = False  # whether its folder has yet to be made from the base's
    revisions: dict[str, str] = field(default_factory=dict)  # of the models on the hub

    @property
    def state(self) -> str:
        return "finished" if self.is_finished else f"{self.steps - self.steps_done} of {self.steps} steps to do"


def check_runs(
    runs: Sequence[PlannedRun], ablation: AblationFolder, allow_changes: bool, dry: bool, side_by_side: int
) -> list[Job]:
    """Raises InputError for the first run that `grpo train --resume` would refuse, or that cannot be forked.

    With `fork_at`, each seed's jobs begin with the base, if that is finished or an arm needs it.
    """
    for run in runs:
        with _naming(run):
            run.config.check_rl()
        if run.base and run.fork_at:
            with _naming(run):
                check_settings(run.base.config, run.config, run.fork_at, WAY_OUT)
    checker, jobs = _Checker(ablation, allow_changes, dry, side_by_side), list[Job]()
    for _, of_one_seed in itertools.groupby(runs, lambda run: run.seed):
        first, *rest = of_one_seed
        base = checker.check(first.base, None) if first.base else None
        arms = [checker.check(run, base) for run in (first, *rest)]
        jobs += [base, *arms] if base and (base.is_finished or any(job.needs_fork for job in arms)) else arms
    if len({job.requirements.cluster.address for job in jobs if job.requirements}) > 1:
        raise InputError("cluster.address differs between the arms, and an ablation has one Ray. Set it for all.")
    return jobs


@contextlib.contextmanager
def _naming(run: PlannedRun) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the run {run.title}:\n{error}") from None


class _Checker:
    def __init__(self, ablation: AblationFolder, allow_changes: bool, dry: bool, side_by_side: int) -> None:
        self.ablation, self.allow_changes, self.dry, self.side_by_side = ablation, allow_changes, dry, side_by_side
        self._planned: dict[object, tuple[int, Requirements | None, dict[str, str]]] = {}

    def check(self, run: PlannedRun, base: Job | None) -> Job:
        config = run.placed_in(self.ablation.path)
        end = None if run.stop_at else _curriculums_end(config)
        with _naming(run), public_errors(), RunFolder(_ending_at(config, end) if end else config, True) as folder:
            is_new = base is not None and not has_own_steps(folder.path, base.steps)
            resume = Resume(folder, self.allow_changes or is_new)
            revisions = resume.pinned_revisions() or (base.revisions if base else {})
            steps, needs, mended = self._plan(run.arm, config, revisions, resume.earlier_data)
            if needs:
                resume.compare(needs.facts, mended)  # a finished run's too, or new seeds would join it on other data
            if run.stop_at:
                if steps < run.stop_at:
                    raise InputError(_too_short(run.stop_at, steps))
                if resume.step > run.stop_at:
                    raise InputError(f"{folder.path} has been trained beyond the fork. Move it away.")
                is_finished = folder.facts.get("status") == "finished" and resume.step == run.stop_at
                return Job(run, run.stop_at, resume.step, is_finished, needs, revisions=revisions)
            if end and resume.is_finished:
                return Job(run, end, end, True, needs)
            if not base:
                return Job(run, steps, resume.step, resume.is_finished, needs)
            if steps <= base.steps:
                raise InputError(_too_short(base.steps, steps))
            if needs and base.requirements:
                check_content(base.requirements.facts, needs.facts, WAY_OUT)
            # An arm that has lost its checkpoints starts again from the fork, and not from step 0.
            needs_fork = not resume.is_finished and (is_new or resume.step < base.steps)
            return Job(run, steps, max(resume.step, base.steps), resume.is_finished, needs, needs_fork)

    def _plan(
        self, arm: str, config: Config, revisions: dict[str, str], earlier_data: str | None
    ) -> tuple[int, Requirements | None, dict[str, str]]:
        if (
            key := (arm, earlier_data, *revisions.items())
        ) not in self._planned:  # nothing in a plan depends on the seed
            say(f"Checking {describe(arm)}.")
            with start_user_code(config) as code:
                plan = make_plan(config, code, training=True, revisions=revisions, side_by_side=self.side_by_side)
                self._planned[key] = (
                    plan.config.train.steps,
                    None if self.dry else _requirements(plan),
                    mended_faults(plan, earlier_data),
                )
        return self._planned[key]


def _curriculums_end(config: Config) -> int | None:
    """A run that its curriculum has ended is finished, as it could do no further step."""
    if config.data.curriculum.retire_above is None:
        return None
    return read_run(Path(str(config.output_dir)), "").early_end


def _ending_at(config: Config, step: int) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update={"steps": step, "passes": None})})


def _too_short(fork_at: int, steps: int) -> str:
    return f"fork_at is {fork_at}, and the run has {steps} steps, counting those before the fork. Raise train.steps."


def _requirements(plan: Plan) -> Requirements:
    for model in plan.models:
        model.fetch_weights()
    workers, learner, worker = plan.placement.workers, plan.placement.learner, plan.placement.worker
    facts, ranks = run_facts(plan), plan.placement.ranks
    learning, sampling = ranks * learner.threads, workers * worker.threads
    threads = learning + sampling if plan.config.max_staleness else max(learning, sampling)
    return Requirements(
        pool=plan.pool_spec,
        cores=max(threads, ranks * learner.cpus + workers * worker.cpus),
        gpus=plan.placement.gpus,
        memory=estimate(plan).everything,
        object_store=object_store_bytes(plan),
        samples=samples_bytes(plan),
        facts=facts,
        cluster=plan.config.cluster,
        machines=plan.placement.machines,
    )
