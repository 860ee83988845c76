"""`grpo ablate`, from the command line to the report."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from grpo.errors import InputError, logger, public_errors
from grpo.experiments.ablation.no_effect import check_effects
from grpo.experiments.ablation.runs import AblationFolder, plan_runs
from grpo.experiments.ablation.spec import load_spec
from grpo.experiments.report.notes import fairness_notes
from grpo.preflight.preload import preloading
from grpo.runs.interrupts import Interrupts
from grpo.runs.resume import program
from grpo.runs.terminal import columns, say, without_repeated_notes


def run_ablation(
    source: str, overrides: Sequence[str], resume: bool, allow_changes: bool, dry: bool
) -> tuple[list[str], bool]:
    """Checks the runs, trains them and writes the report. Returns the lines for stdout, and whether all succeeded."""
    if allow_changes and not resume:
        raise InputError("--allow-changes is for an ablation that is resumed. Add --resume, or remove it.")
    spec = load_spec(source, overrides)
    keep = spec.settings.keep_checkpoints
    with without_repeated_notes():
        runs = plan_runs(spec)
    side_by_side = min(spec.settings.parallel or len(runs), len(runs))  # finished ones too, so a resume plans alike
    with (
        Interrupts() as interrupts,
        public_errors(),
        AblationFolder(spec.name, spec.output_dir, resume) as folder,
        contextlib.nullcontext() if dry else preloading(runs[0].config),
    ):
        from grpo.experiments.ablation.jobs import check_runs
        from grpo.experiments.ablation.scheduler import Scheduler, count_parallel_runs, warn_of_full_disk
        from grpo.experiments.report.command import check_replaceable, write_report
        from grpo.experiments.report.study import read_study

        folder.check_fork(spec.settings.fork_at)
        check_effects(runs, begun=[run.arm for run in runs if (folder.path / run.path / "run.json").exists()])
        check_replaceable(folder.path / "report.html", folder.path, "Move it away.")
        say(f"Checking {len(runs)} runs.")
        with without_repeated_notes():  # most notes would come once for each arm or seed
            jobs = check_runs(runs, folder, allow_changes, dry, side_by_side)
        for note in fairness_notes({run.arm: run.config for run in runs}):
            logger.warning(note)
        if dry:
            rows = [[job.run.arm, str(job.run.seed), job.run.path, job.state] for job in jobs]
            return columns([["arm", "seed", "folder", "state"], *rows]), True
        todo = [job for job in jobs if not job.is_finished]
        needs = [job.requirements for job in todo if job.requirements]
        parallel = count_parallel_runs(needs, spec.settings.parallel) if todo else 0
        warn_of_full_disk(needs, folder, keep)
        folder.begin(runs, [job.steps for job in jobs if not job.run.stop_at])
        rest = [override for override in overrides if not override.startswith("output_dir=")]
        again = shlex.join([program(), "ablate", source, *rest, f"output_dir={folder.path}", "--resume"])
        advice = f"To resume: cd {shlex.quote(str(Path.cwd()))} && {again}"
        try:
            for job in jobs:
                if job.is_finished and not keep:
                    folder.remove_checkpoints(job.run)
            if todo:
                say(f"{len(todo)} of {len(jobs)} runs to do, {parallel} at a time, in {folder.path}\n{advice}")
                Scheduler(todo, folder, allow_changes, keep, side_by_side).run(parallel, interrupts)
            study = read_study([folder.path])
            lines = write_report(study, folder.path / "report.html", folder.path)
        except BaseException as error:
            error.add_note(f"For the results so far: {shlex.join([program(), 'report', str(folder.path)])}")
            error.add_note(advice)
            raise
    if failed := sum(run.status == "failed" for run in study.runs):
        say(f"error: {failed} of {len(runs)} runs failed. {advice}", style="red")
    return lines, not failed
