"""`fork_at`: an arm's run folder begins as a copy of the base's, from which the arm goes on as a resumed run does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo.config.schema import Config
from grpo.errors import RunError
from grpo.fork import copy_run
from grpo.runs.checkpoints import Checkpoint, Checkpoints, DamageError, read_checkpoint
from grpo.runs.files import atomic_folder
from grpo.runs.folder import RunFolder, read_facts
from grpo.runs.logs import read_rows

WAY_OUT = "Set it for all runs under `overrides`, or remove fork_at."


def has_own_steps(folder: Path, step: int) -> bool:
    """Until then a forked run has nothing to lose, and may be forked again with any settings."""
    logged = [row["step"] for row in read_rows(folder / "metrics.jsonl", step + 1)]
    return max([0, *logged, *Checkpoints(folder / "checkpoints").steps()]) > step


def fork(base: Config, arm: Config, step: int, facts: Mapping[str, Any]) -> None:
    """Makes the arm's folder, which appears whole or not at all. `facts` are the arm's, for its run.json."""
    source = Path(str(base.output_dir))
    if (end := read_facts(source / "run.json")["model_step"]) != step:
        raise RunError(f"The base ended early, after step {end}, and this arm starts at step {step}. Lower fork_at.")
    checkpoints = _checkpoints(source, step, with_earlier=bool(arm.checkpoint.keep_best))
    with (
        atomic_folder(Path(str(arm.output_dir))) as path,
        RunFolder(arm.model_copy(update={"output_dir": str(path)}), resume=False) as folder,
    ):
        copy_run(source, base, folder, arm, checkpoints, facts, {})


def _checkpoints(source: Path, step: int, with_earlier: bool) -> list[Checkpoint]:
    """The checkpoint of the fork. An earlier one may be the best so far, which `checkpoint.keep_best` keeps."""
    saved = Checkpoints(source / "checkpoints")
    earlier = [each for each in saved.steps() if each < step and with_earlier]
    try:
        return [read_checkpoint(saved.path(each)) for each in (*earlier, step)]
    except DamageError as damage:
        raise RunError(f"A checkpoint in {source} is damaged: {damage}. Delete that folder, and resume.") from damage
