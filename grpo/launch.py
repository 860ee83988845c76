"""The order in which a run starts: the last checks, then the run folder, then the processes, then the loop."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from grpo.config.schema import Config
from grpo.errors import InputError, logger, public_errors
from grpo.objective.notices import notices
from grpo.preflight.adapters import merge_adapter
from grpo.preflight.checks import check_disk, check_named_rewards, check_shared, run_facts
from grpo.preflight.mended import mended_faults
from grpo.preflight.plan import make_plan
from grpo.preflight.types import Plan
from grpo.processes import evaluating, evaluation_processes, ray_for
from grpo.rollout.evaluation import check_out, write_pass_rates
from grpo.runs.files import free_name
from grpo.runs.folder import WARM_UP, RunFolder
from grpo.runs.interrupts import Interrupts
from grpo.runs.outcome import conclude
from grpo.runs.progress import Display
from grpo.runs.resume import Resume
from grpo.runs.secrets import find_secrets
from grpo.runs.terminal import say
from grpo.runs.trackers import Trackers
from grpo.stages import Sharing, Stages
from grpo.sync.pool import PoolCache
from grpo.types import Callback, Metrics
from rewards.controls import SHUFFLED, of_unknown_form
from rewards.user_code import UserCode


def launch(
    config: Config,
    code: UserCode,
    folder: RunFolder,
    resume: Resume,
    display: Display,
    interrupts: Interrupts,
    *,
    how_to_resume: Callable[[], str] | None = None,
    pools: PoolCache | None = None,
    callbacks: Sequence[Callback] = (),
    sharing: Sharing | None = None,
    stop_at: int | None = None,
    side_by_side: int = 0,
) -> None:
    """Trains one run. With `stop_at` it ends after that step, on the schedules of its full length.

    An ablation passes `pools`, to keep the rollout workers from one run to the next. It divides the GPUs among the
    runs that go `side_by_side`.
    """
    is_rl, revisions = not folder.is_supervised, resume.pinned_revisions()
    plan = make_plan(
        config, code, training=is_rl, only_warm_up=not is_rl, revisions=revisions, side_by_side=side_by_side
    )
    check_named_rewards(plan)
    display.phase("fetching the weights", announce=not all(model.is_local for model in plan.models))
    for model in plan.models:
        model.fetch_weights()
    check_disk(plan, folder)
    check_shared(plan, folder.path)
    facts, warms_up = run_facts(plan), is_rl and config.warm_up_steps and not resume.checkpoint
    is_outdated = warms_up and folder.existed and _has_other_warm_up(folder, config, facts, resume.allow_changes)
    resume.begin(facts, mended_faults(plan, resume.earlier_data))
    if is_outdated:
        kept = (folder.path / WARM_UP).rename(free_name(folder.path / f"{WARM_UP}.before"))
        logger.warning(f"the warm-up so far had other settings, so it starts again. The earlier one is now in {kept}.")
    advice = f"To resume: {how_to_resume()}" if how_to_resume else None
    _introduce(plan, folder, resume, advice)
    display.phase("starting Ray and loading the model", announce=True)
    try:
        with (
            Trackers(config.logging, folder.path) as trackers,
            folder.recording_outcome(),
            folder.recording_timeline(config.profile),
            public_errors(started=True),
            ray_for(plan),
            contextlib.ExitStack() as stack,
        ):
            if not pools:
                stack.callback((pools := PoolCache(keep_warm=True)).stop)
            stages = Stages(plan, display, interrupts, pools, sharing or Sharing())
            if warms_up:
                with _warm_up_in(folder, config) as warm_up:
                    _warm_up_for_rl(stages, warm_up, facts, folder)
            if is_rl:
                stages.train(resume, stop_at, partial(_after_step, trackers, callbacks))
            else:
                stages.warm_up(resume, partial(_after_step, trackers, callbacks))
            conclude(folder, config.checkpoint.keep_best)
    except BaseException as error:
        if advice:
            error.add_note(advice)
        raise


@contextlib.contextmanager
def _warm_up_in(run: RunFolder, config: Config) -> Iterator[Resume]:
    """A run's warm-up is a run of its own, in a folder within the other's."""
    logging = config.logging.model_copy(update={"name": f"{config.logging.name or run.path.name}, warm-up"})
    own = {"output_dir": str(run.path / WARM_UP), "logging": logging}
    with RunFolder(config.model_copy(update=own), resume=True, is_supervised=True) as folder:
        yield Resume(folder, allow_changes=False)


def _has_other_warm_up(run: RunFolder, config: Config, facts: dict[str, Any], allow_changes: bool) -> bool:
    """Whether the warm-up in the folder cannot go on under this config. That is refused unless changes are allowed."""
    try:
        with _warm_up_in(run, config) as earlier:
            earlier.compare(facts)
    except InputError:
        if not allow_changes:
            raise
        return True
    return False


def _warm_up_for_rl(stages: Stages, resume: Resume, facts: dict[str, Any], run: RunFolder) -> None:
    """Its evaluation of the starting model goes into the run's log too, at a step before 0."""
    folder, config = resume.folder, stages.plan.config
    if not resume.is_finished:
        resume.begin(facts)
        if resume.step:
            say(f"Resuming the warm-up after step {resume.step}.")
        with Trackers(config.logging, folder.path), folder.recording_outcome():
            stages.warm_up(resume, lambda _: False, precedes_rl=True)
    folder.checkpoints.remove_all()
    for row in folder.logs.evaluations[:1]:
        run.logs.add_evaluation(-config.warm_up_steps, row, [], folder.logs.rates_at(0))


def launch_evaluation(config: Config, code: UserCode, display: Display, out: Path | None) -> Metrics:
    """Evaluates a model once. It needs no run folder, and a learner only to compare the model with a teacher."""
    if out:
        check_out(out, config.data)
    plan = make_plan(config, code, training=False)
    check_named_rewards(plan)
    display.phase("fetching the weights", announce=not all(model.is_local for model in plan.models))
    for model in plan.models:
        model.fetch_weights()
    check_shared(plan, None)
    say("\n".join([f"Evaluating {plan.summary()}", *plan.pass_summary()]))
    if plan.placement.gpus:
        say(plan.gpu_summary())
    with contextlib.ExitStack() as stack:
        if plan.model.adapter:  # there is no learner to send merged weights, so the engines load them from a folder
            display.phase("merging the adapter", announce=True)
            shared = plan.model.adapter.parent if plan.placement.is_cluster else None
            merged = stack.enter_context(tempfile.TemporaryDirectory(prefix=".grpo-merged-", dir=shared))
            merge_adapter(plan.model, Path(merged), plan.engine_spec.dtype)
            plan = replace(plan, engine_spec=replace(plan.engine_spec, model=merged))
        display.phase("starting Ray and loading the model", announce=True)
        logs = Path(tempfile.mkdtemp(prefix="grpo-eval-"))  # it is kept after a failure, whose message names it
        with evaluation_processes(plan, logs) as (pool, sync), evaluating(plan, pool, sync) as evaluator:
            display.phase("evaluating", announce=True, unfinished=pool.unfinished)
            settings = config.eval.model_copy(update={"drift": False})  # a model has no drift from itself
            metrics, groups = replace(evaluator, settings=settings).run(steps_done=0, sync=sync)
        shutil.rmtree(logs)
    display.evaluation(None, metrics)
    if out:
        write_pass_rates(out, groups, config.eval, find_secrets(config))
    return metrics


def _introduce(plan: Plan, folder: RunFolder, resume: Resume, advice: str | None) -> None:
    config = plan.config
    lines = [f"Training {plan.summary()}", *plan.worked_summary()]
    lines += [*[f"Objective: {config.objective()}"] * bool(plan.train), *plan.pass_summary()]
    say("\n".join([*lines, f"Run folder: {folder.path}"]))
    if plan.placement.gpus:
        say(plan.gpu_summary())
    if config.control == SHUFFLED:
        say("Control: it is trained with other rows' images, and evaluated with the right ones.")
    elif config.control:
        say(f"Control: it is trained on the {config.control} reward, and evaluated on the real ones.")
    if config.control == "format" and (labels := of_unknown_form(config.rewards)):
        logger.warning(
            f"the format control cannot tell what form {', '.join(labels)} asks for, and pays any finished sample "
            "that is not blank. For a stricter control, add an arm with a reward of your own."
        )
    if config.control == "format" and not config.rewards:
        logger.warning("the format control knows nothing of the environment, and pays any finished last turn.")
    if resume.has_past:
        say(
            f"Resuming after step {resume.step}." if resume.step else "Starting again, as there is no whole checkpoint."
        )
    if advice:
        say(advice)  # now as well as on failure, since a run that is killed cannot say it
    for notice in notices(config.algorithm, config.train.updates, config.max_staleness > 0) if plan.train else ():
        logger.warning(notice)


def _after_step(trackers: Trackers, callbacks: Sequence[Callback], metrics: dict[str, Any]) -> bool:
    """Ends the run if a callback returns a boolean True, also numpy's or torch's. Other truthy values do not."""
    trackers.check()
    results = [callback(dict(metrics)) for callback in callbacks]
    ends = any((result.tolist() if hasattr(result, "tolist") else result) is True for result in results)
    if ends:
        say(f"A callback ends the run after step {metrics['step']}.")
    return ends
