"""`fork_at`: an arm's run folder begins as a copy of the base's, from which the arm goes on as a resumed run does."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo.config.keys import is_marked
from grpo.config.schema import Config
from grpo.errors import InputError, RunError
from grpo.learner.checkpoint import SCALARS
from grpo.runs.checkpoints import STATE, SUMS, Checkpoint, Checkpoints, DamageError, read_checkpoint
from grpo.runs.files import atomic_folder
from grpo.runs.folder import RunFolder, read_facts
from grpo.runs.logs import NAMES, read_rows
from grpo.runs.resume import changed_facts, changed_settings
from rewards.marks import Mark

WAY_OUT = "Set it for all runs under `overrides`, or remove fork_at."


def check_settings(base: Config, arm: Config, step: int) -> None:
    if fixed := [change.key for change in changed_settings(base, arm) if is_marked(change.key, Mark.FIXED)]:
        raise InputError(f"{fixed[0]} is not the base's, whose checkpoint the arm starts from. {WAY_OUT}")
    every = base.algorithm.reference.refresh_every
    has_moved = base.algorithm.kl.needs_reference and every and every <= step
    if has_moved and arm.algorithm.kl.needs_reference and not arm.algorithm.reference.refresh_every:
        raise InputError(
            "algorithm.reference.refresh_every: the base moves the reference before the fork, so this arm would not "
            "get the original one. Set it in the arms that need it, and not in the base."
        )


def check_prompts(base: Mapping[str, Any], arm: Mapping[str, Any]) -> None:
    """Takes the two runs' facts. Other sections than `data` can change a prompt, or have it dropped."""
    if base["fingerprints"]["data.train"] != arm["fingerprints"]["data.train"]:
        raise InputError(
            "its training prompts are not the base's, so it cannot go on from the base's position in them. The cause "
            f"is in its rewards, environment or rollout.max_new_tokens. {WAY_OUT}"
        )


def has_own_steps(folder: Path, step: int) -> bool:
    """Until then a forked run has nothing to lose, and may be forked again with any settings."""
    logged = [row["step"] for row in read_rows(folder / "metrics.jsonl", step + 1)]
    return max([0, *logged, *Checkpoints(folder / "checkpoints").steps()]) > step


def fork(base: Config, arm: Config, step: int, facts: Mapping[str, Any]) -> None:
    """Makes the arm's folder, which appears whole or not at all. `facts` are the arm's, for its run.json."""
    source = Path(str(base.output_dir))
    base_facts = read_facts(source / "run.json")
    if (end := base_facts["model_step"]) != step:
        raise RunError(f"The base ended early, after step {end}, and this arm starts at step {step}. Lower fork_at.")
    checkpoints = _checkpoints(source, step, with_earlier=bool(arm.checkpoint.keep_best))
    metrics, evaluations = (read_rows(source / name, step) for name in NAMES)
    changes = [change for change in changed_settings(base, arm) if change.effect == "experiment"]
    # A teacher, and a file of the user's code, is known by its content and not by its path.
    changes += changed_facts(*({"fingerprints": each["fingerprints"]} for each in (base_facts, facts)))
    origin = {
        "step": step,
        "evaluation": next((row for row in evaluations if row["step"] == step), None),
        "changes": list(dict.fromkeys(change.key for change in changes)),
    }
    with (
        atomic_folder(Path(str(arm.output_dir))) as path,
        RunFolder(arm.model_copy(update={"output_dir": str(path)}), resume=False) as folder,
    ):
        folder.begin(step, {**facts, "fork": origin})
        shutil.copytree(source / "samples", path / "samples", dirs_exist_ok=True)
        for row in metrics:
            folder.logs.add_step(row["step"], row, [])
        for row in evaluations:
            if row["step"] < step or (arm.eval.every and step % arm.eval.every == 0):
                folder.logs.add_evaluation(row["step"], row, [])
            else:  # the base made it only because it ended there
                (path / "samples" / f"eval-{step:06}.jsonl").unlink(missing_ok=True)
        for checkpoint in checkpoints:
            _copy_checkpoint(checkpoint, folder.checkpoints, _starting_beta(base, arm))


def _checkpoints(source: Path, step: int, with_earlier: bool) -> list[Checkpoint]:
    """The checkpoint of the fork. An earlier one may be the best so far, which `checkpoint.keep_best` keeps."""
    saved = Checkpoints(source / "checkpoints")
    earlier = [each for each in saved.steps() if each < step and with_earlier]
    try:
        return [read_checkpoint(saved.path(each)) for each in (*earlier, step)]
    except DamageError as damage:
        raise RunError(f"A checkpoint in {source} is damaged: {damage}. Delete that folder, and resume.") from damage


def _starting_beta(base: Config, arm: Config) -> float | None:
    """An adaptive β is read from the checkpoint. It goes on from the base's only if that began at the same value."""
    ours, theirs = arm.algorithm.kl, base.algorithm.kl
    goes_on = theirs.target is not None and theirs.beta == ours.beta
    return None if ours.target is None or goes_on else ours.beta


def _copy_checkpoint(checkpoint: Checkpoint, checkpoints: Checkpoints, beta: float | None) -> None:
    def write(path: Path) -> None:
        shutil.copytree(checkpoint.path, path, ignore=shutil.ignore_patterns(STATE, SUMS), dirs_exist_ok=True)
        if beta is not None:
            scalars = json.loads((path / SCALARS).read_bytes())
            (path / SCALARS).write_text(json.dumps(scalars | {"beta": beta}) + "\n")

    checkpoints.save(checkpoint.state, write)
