"""`grpo ablate`, from the command line to the report."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.errors import InputError, public_errors
from grpo.experiments.ablation.folder import AblationFolder
from grpo.experiments.ablation.runs import plan_runs
from grpo.experiments.ablation.spec import load_spec
from grpo.experiments.report.notes import fairness_notes
from grpo.runs.interrupts import Interrupts
from grpo.runs.resume import program
from grpo.runs.terminal import columns, say

if TYPE_CHECKING:
    from grpo.experiments.ablation.checks import Job

logger = logging.getLogger(__name__)


def run_ablation(
    source: str, overrides: Sequence[str], resume: bool, allow_changes: bool, dry: bool
) -> tuple[list[str], bool]:
    """The lines for stdout, and whether no run failed."""
    if allow_changes and not resume:
        raise InputError("--allow-changes is for an ablation that is resumed. Add --resume, or remove it.")
    # TODO: a note that several arms or seeds give while they are planned and checked must be shown only once.
    spec = load_spec(source, overrides)
    runs, keep = plan_runs(spec), spec.settings.keep_checkpoints
    with Interrupts() as interrupts, public_errors(), AblationFolder(spec.name, spec.output_dir, resume) as home:
        from grpo.experiments.ablation.checks import check_runs, count_lanes, note_disk
        from grpo.experiments.ablation.scheduler import Lanes
        from grpo.experiments.report.command import write_report
        from grpo.experiments.report.study import read_study

        say(f"Checking {len(runs)} runs.")
        jobs = check_runs(runs, home, allow_changes, dry)
        for note in fairness_notes({run.arm: run.config for run in runs}):
            logger.warning(note)
        if dry:
            return columns([["arm", "seed", "folder", "state"], *map(_listed, jobs)]), True
        todo = [job for job in jobs if not job.is_finished]
        needs = [job.needs for job in todo if job.needs]
        lanes = count_lanes(needs, spec.settings.parallel) if todo else 0
        note_disk(needs, home, keep)
        home.begin(runs, [job.steps for job in jobs])
        rest = [override for override in overrides if not override.startswith("output_dir=")]
        again = shlex.join([program(), "ablate", source, *rest, f"output_dir={home.path}", "--resume"])
        advice = f"To resume: cd {shlex.quote(str(Path.cwd()))} && {again}"
        try:
            for job in jobs:
                if job.is_finished and not keep:
                    home.drop_checkpoints(job.run)
            if todo:
                say(f"{len(todo)} of {len(runs)} runs to do, {lanes} at a time, in {home.path}\n{advice}")
                Lanes(todo, home, allow_changes, keep).run(lanes, interrupts)
            study = read_study([home.path])
            lines = write_report(study, home.path / "report.html", home.path)
        except BaseException as error:
            error.add_note(f"For the results so far: {shlex.join([program(), 'report', str(home.path)])}")
            error.add_note(advice)
            raise
    if failed := sum(run.status == "failed" for run in study.runs):
        say(f"error: {failed} of {len(runs)} runs failed. {advice}", style="red")
    return lines, not failed


def _listed(job: "Job") -> list[str]:
    state = f"{job.steps - job.steps_done} of {job.steps} steps to do"
    return [job.run.arm, str(job.run.seed), job.run.path, "finished" if job.is_finished else state]
