"""From an accepted config to a running trainer or evaluation: the last checks, then the folder, then the processes."""

import contextlib
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.cluster.runtime import joined
from grpo.config.schema import Config
from grpo.errors import public_errors
from grpo.objective.notices import notices
from grpo.runs.folder import RunFolder
from grpo.runs.interrupts import Interrupts
from grpo.runs.progress import Display
from grpo.runs.resume import Resume
from grpo.runs.terminal import say
from grpo.runs.trackers import Trackers
from rewards.controls import of_unknown_form
from rewards.scorer import Scorer
from rollout_workers.collector import collector_paused

if TYPE_CHECKING:
    from grpo.processes import Engines

logger = logging.getLogger(__name__)

Callback = Callable[[dict[str, Any]], object]


def launch(
    config: Config,
    folder: RunFolder,
    past: Resume,
    interrupts: Interrupts,
    how_to_resume: Callable[[], str] | None,
    engines: "Engines | None" = None,
    callbacks: Sequence[Callback] = (),
) -> None:
    """An ablation gives `engines`, and says itself how to resume."""
    start = time.perf_counter()
    with (
        Display(done=past.step) as display,
        Scorer(config.rewards) as scorer,
        joined(config.cluster),
    ):
        display.phase("reading the data", announce=True)
        with collector_paused():  # the rewards load meanwhile
            from grpo.preflight.checks import check_shared, run_facts
            from grpo.preflight.plan import make_plan
            from grpo.processes import training_processes
            from grpo.runs.saving import check_disk
            from grpo.trainer import Trainer

        plan = make_plan(config, scorer, training=True, revisions=past.pinned_revisions())
        display.set_steps(plan.config.train.steps)
        display.phase("fetching the weights", announce=not all(model.is_local for model in plan.models))
        for model in plan.models:
            model.fetch_weights()
        check_disk(plan, folder)
        check_shared(plan, folder.path)
        past.begin(run_facts(plan))
        say(f"Training {plan.summary()}\nObjective: {config.algorithm.summary()}\nRun folder: {folder.path}")
        if config.control:
            say(f"Control: it is trained on the {config.control} reward, and evaluated on the real ones.")
        if config.control == "format" and (labels := of_unknown_form(config.rewards)):
            logger.warning(
                f"the format control cannot tell what form {', '.join(labels)} asks for, and pays any finished sample "
                "that is not blank. For a stricter control, add an arm with a reward of your own."
            )
        if past.has_past:
            say(
                f"Resuming after step {past.step}." if past.step else "Starting again, as there is no whole checkpoint."
            )
        if advice := how_to_resume and f"To resume: {how_to_resume()}":
            say(advice)  # now as well, since a run that is killed cannot say it
        for notice in notices(
            config.algorithm, config.train.epochs * config.train.minibatches, config.max_staleness > 0
        ):
            logger.warning(notice)
        display.phase("starting Ray and loading the model", announce=True)
        try:
            with (
                Trackers(config.logging, folder.path) as trackers,
                folder.recording_outcome(),
                folder.recording_timeline(config.profile),
                public_errors(started=True),
                training_processes(plan, folder.path / "logs", engines) as (pool, learner),
            ):
                trainer = Trainer(plan, pool, learner, folder, display, interrupts)
                trainer.start(past.checkpoint)
                folder.count_seconds("start", start)
                trainer.run(after_step=lambda metrics: _after_step(metrics, trackers, callbacks))
        except BaseException as error:
            if advice:
                error.add_note(advice)
            raise


def _after_step(metrics: dict[str, Any], trackers: Trackers, callbacks: Sequence[Callback]) -> bool:
    """Only True ends the run, also as numpy's or torch's. A callback may well return something else by the way."""
    trackers.check()
    results = [callback(dict(metrics)) for callback in callbacks]
    ends = any((result.tolist() if hasattr(result, "tolist") else result) is True for result in results)
    if ends:
        say(f"A callback ends the run after step {metrics['step']}.")
    return ends


def launch_evaluation(config: Config, out: Path | None) -> dict[str, Any]:
    with Display() as display, Scorer(config.rewards) as scorer, contextlib.ExitStack() as stack:
        display.phase("reading the data", announce=True)
        with collector_paused():
            from grpo.preflight.adapters import merge_adapter
            from grpo.preflight.checks import check_shared
            from grpo.preflight.plan import make_plan
            from grpo.processes import sampling_processes
            from grpo.rollout.evaluation import check_out, run_evaluation, write_pass_rates

        if out:
            check_out(out, config)
        plan = make_plan(config, scorer, training=False)
        display.phase("fetching the weights", announce=not plan.model.is_local)
        plan.model.fetch_weights()
        check_shared(plan, None)
        say(f"Evaluating {plan.summary()}")
        if plan.model.adapter:  # there is no learner to send the merged weights
            display.phase("merging the adapter", announce=True)
            shared = plan.model.adapter.parent if plan.placement.is_cluster else None
            merged = stack.enter_context(tempfile.TemporaryDirectory(prefix=".grpo-merged-", dir=shared))
            merge_adapter(plan.model, Path(merged), plan.spec.dtype)
            plan = replace(plan, spec=replace(plan.spec, model=merged))
        display.phase("starting Ray and loading the model", announce=True)
        logs = Path(tempfile.mkdtemp(prefix="grpo-eval-"))  # kept after a failure, whose message names it
        with sampling_processes(plan, logs) as pool:
            display.phase("evaluating", announce=True)
            display.unfinished = pool.unfinished
            metrics, groups = run_evaluation(plan, pool, steps_done=0)
        shutil.rmtree(logs)
    if out:
        write_pass_rates(out, config, groups)
    return metrics
