"""Trying every run before the first starts, and finding how many fit on the machine at once."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from grpo.cluster.machines import Machine
from grpo.config.rollout import ClusterSettings
from grpo.errors import InputError, public_errors
from grpo.experiments.ablation.folder import AblationFolder
from grpo.experiments.ablation.runs import PlannedRun
from grpo.preflight.checks import run_facts
from grpo.preflight.memory import estimate
from grpo.preflight.plan import Plan, make_plan
from grpo.processes import engine_key, object_store_bytes
from grpo.runs.files import nearest_existing
from grpo.runs.folder import RunFolder
from grpo.runs.resume import Resume
from grpo.runs.terminal import say
from rewards.scorer import Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Needs:
    engines: tuple[object, ...]
    cores: int
    gpus: float
    memory: float  # on a CPU, roughly
    object_store: int
    facts: dict[str, Any]
    cluster: ClusterSettings
    machines: Sequence[Machine]


@dataclass(frozen=True)
class Job:
    run: PlannedRun
    steps: int
    steps_done: int
    is_finished: bool
    needs: Needs | None  # unknown in a dry run, which fetches no weights


def check_runs(runs: Sequence[PlannedRun], home: AblationFolder, allow_changes: bool, dry: bool) -> list[Job]:
    jobs, tried = [], dict[object, tuple[int, Needs | None]]()
    for run in runs:
        try:
            config = run.placed_in(home.path)
            with public_errors(), RunFolder(config, True) as folder:
                past = Resume(folder, allow_changes)
                revisions = past.pinned_revisions()
                if (key := (run.arm, *revisions.items())) not in tried:  # nothing in a plan depends on the seed
                    say(f"Checking the arm {run.arm}.")
                    with Scorer(config.rewards) as scorer:
                        plan = make_plan(config, scorer, training=True, revisions=revisions)
                        tried[key] = plan.config.train.steps, None if dry else _needs(plan)
                steps, needs = tried[key]
                if needs:
                    past.compare(needs.facts)  # a finished run's too, or new seeds would join it on other data
        except InputError as error:
            raise InputError(f"In the run {run.title}:\n{error}") from None
        jobs.append(Job(run, steps, past.step, past.is_finished, needs))
    if len({job.needs.cluster.address for job in jobs if job.needs}) > 1:
        raise InputError("cluster.address differs between the arms, and an ablation has one Ray. Set it for all.")
    return jobs


def _needs(plan: Plan) -> Needs:
    for model in plan.models:
        model.fetch_weights()
    workers, learner, worker = plan.config.rollout.workers, plan.placement.learner, plan.placement.worker
    facts, ranks = run_facts(plan), plan.config.learner.workers
    threads = (sum if plan.config.max_staleness else max)((ranks * learner.threads, workers * worker.threads))
    return Needs(
        engines=engine_key(plan),
        cores=max(threads, ranks * learner.cpus + workers * worker.cpus),
        gpus=ranks * learner.gpus + workers * worker.gpus,
        memory=estimate(plan).everything,
        object_store=object_store_bytes(plan),
        facts=facts,
        cluster=plan.config.cluster,
        machines=plan.placement.machines,
    )


def count_lanes(needs: Sequence[Needs], wanted: int | None) -> int:
    """A run keeps the threads that its config gives it, as fewer would change its last bits."""
    machines = needs[0].machines
    if gpus := max(need.gpus for need in needs):
        room = int(sum(machine.gpus for machine in machines) // math.ceil(gpus))
        if wanted and min(wanted, len(needs)) > room:
            raise InputError(f"parallel: each run takes {gpus:g} GPUs, so there is room for {room}. Lower it.")
    else:
        memory = sum(machine.memory if machine.node else psutil.virtual_memory().available for machine in machines)
        by_cores = sum(machine.cores for machine in machines) // max(need.cores for need in needs)
        room = int(min(by_cores, memory // max(need.memory for need in needs)))
    return max(1, min(wanted or room, len(needs)))


def note_disk(needs: Sequence[Needs], home: AblationFolder, keep: bool) -> None:
    needed = sum(4 * need.facts["parameters"] * (4 if keep else 1) for need in needs)
    if (free := shutil.disk_usage(nearest_existing(home.path)).free) < needed:
        fix = "Free some space" + ", or set keep_checkpoints=false" * keep
        logger.warning(f"the runs will leave at least {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free. {fix}.")
