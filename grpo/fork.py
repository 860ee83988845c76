"""A new run that goes on from another's checkpoint. Its folder begins as a copy, and it then resumes from that."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grpo.config.keys import is_marked
from grpo.config.schema import Config
from grpo.config.yaml_text import read_yaml
from grpo.errors import InputError
from grpo.learner.checkpoint import SCALARS
from grpo.runs.checkpoints import STATE, SUMS, Checkpoint, Checkpoints, DamageError, find_checkpoint
from grpo.runs.files import LOCK, atomic_folder
from grpo.runs.folder import WARM_UP, RunFolder, as_config, read_facts
from grpo.runs.logs import Logs
from grpo.runs.resume import Resume, changed_facts, changed_settings, pinned_revisions
from grpo.runs.terminal import say
from rewards.marks import Mark

WAY_OUT = "Put it back, or start from that checkpoint's weights alone by giving it as model.name."


class Fork(Resume):
    """`grpo train --from`. The other run's folder is only read."""

    def __init__(self, folder: RunFolder, source: Path) -> None:
        super().__init__(folder, allow_changes=False)
        self.origin = _find(source.absolute())
        self.source, self.step = self.origin.path.parent.parent, self.origin.state.step
        self.checkpoint, self.base_facts = self.origin, read_facts(self.source / "run.json")
        if self.base_facts.get("supervised"):
            raise InputError(f"--from: {source} is of a warm-up, and not of RL. Give it as model.name instead.")
        self.base = as_config(read_yaml(self.source / "config.yaml"))
        check_settings(self.base, self.config, self.step, WAY_OUT, may_move=True)
        if self.base.warm_up_steps and not (self.source / WARM_UP / "model").is_dir():
            raise InputError(f"--from: {self.source / WARM_UP / 'model'}, the run's reference, is missing. Restore it.")
        if missing := Logs(self.source, folder.secrets).read(self.step):
            raise InputError(f"--from: {self.source / 'metrics.jsonl'} has lost step {missing[0]}. Restore it.")

    def pinned_revisions(self) -> dict[str, str]:
        return pinned_revisions(self.base_facts, changed_settings(self.base, self.config))

    def begin(self, facts: dict[str, Any], mended: Mapping[str, str] = {}) -> None:
        if (steps := self.config.train.steps_for(facts["training_prompts"])) <= self.step:
            raise InputError(
                f"--from: the checkpoint is of step {self.step}, and this run has {steps}. Raise train.steps."
            )
        check_content(self.base_facts, facts, WAY_OUT)
        origin = {"checkpoint": str(self.origin.path)}
        copy_run(self.source, self.base, self.folder, self.config, [self.origin], facts, origin)
        self.checkpoint = Checkpoint(self.folder.checkpoints.path(self.step), self.origin.state)
        changes = ", ".join(self.folder.facts["fork"]["changes"]) or "nothing"
        say(f"Going on after step {self.step} of {self.source}, with {changes} changed.")


def _find(source: Path) -> Checkpoint:
    try:
        found = find_checkpoint(source)
    except DamageError as damage:
        raise InputError(f"--from: the checkpoint {source} is damaged: {damage}.") from damage
    if not found:
        raise InputError(f"--from: {source} is neither a checkpoint nor a run that has a whole one. Check the path.")
    found = Checkpoint(found.path.resolve(), found.state)
    if not all((found.path.parent.parent / name).is_file() for name in ("run.json", "config.yaml")):
        raise InputError(
            f"--from: {source} is not in its run's folder, whose settings and logs are needed. Put it back into "
            "checkpoints/, or start from its weights alone by giving it as model.name."
        )
    return found


def check_settings(base: Config, new: Config, step: int, way_out: str, may_move: bool = False) -> None:
    """Files that `may_move` are left to `check_content`."""
    changes = (change for change in changed_settings(base, new) if change.effect == "experiment" or not may_move)
    if fixed := [change.key for change in changes if is_marked(change.key, Mark.FIXED)]:
        raise InputError(f"{fixed[0]} is not that of the run whose checkpoint this one starts from. {way_out}")
    every = base.algorithm.reference.refresh_every
    has_moved = base.algorithm.kl.needs_reference and every and every <= step
    if has_moved and new.algorithm.kl.needs_reference and not new.algorithm.reference.refresh_every:
        raise InputError(
            "algorithm.reference.refresh_every: the other run moves the reference before this one starts, so this one "
            "would not get the original. Set it here too, or not there."
        )


def check_content(base: Mapping[str, Any], new: Mapping[str, Any], way_out: str) -> None:
    """Takes the two runs' facts. Other sections than `data` can change a prompt, or have it dropped."""
    keys = [change.key for change in changed_facts(*({"fingerprints": each["fingerprints"]} for each in (base, new)))]
    both = base["fingerprints"].keys() & new["fingerprints"].keys()  # a run without a KL term loads no reference
    if "data.train" in keys:
        raise InputError(
            "its training prompts are not those of the run that it starts from, so it cannot go on from that position "
            f"in them. The cause is in the data, the rewards, the environment or rollout.max_new_tokens. {way_out}"
        )
    if models := [key for key in keys if key in ("model.name", "model.adapter", *both & {"model.reference"})]:
        raise InputError(f"{models[0]} has other weights than in the run that this one starts from. {way_out}")


def copy_run(
    source: Path,
    base: Config,
    folder: RunFolder,
    config: Config,
    checkpoints: Sequence[Checkpoint],
    facts: Mapping[str, Any],
    origin: Mapping[str, Any],
) -> None:
    """Begins `folder` with all that the run in `source` had at the last of these checkpoints.

    `facts` and `origin` are for the new run.json. The checkpoints come last, so a run that has one has the rest.
    """
    step, logs = checkpoints[-1].state.step, Logs(source, folder.secrets)
    logs.read(step)
    changes = [change for change in changed_settings(base, config) if change.effect == "experiment"]
    # A teacher, and a file of the user's code, is known by its content and not by its path.
    both = (earlier := read_facts(source / "run.json"), facts)
    changes += changed_facts(*({"fingerprints": each["fingerprints"]} for each in both))
    fork = {
        "step": step,
        "evaluation": next((row for row in logs.evaluations if row["step"] == step), None),
        "changes": list(dict.fromkeys(change.key for change in changes)),
    }
    fork |= {"fork": earlier["fork"]} if earlier.get("fork", {}).get("step", step) < step else {}
    altered = [entry for entry in earlier.get("resumes", []) if entry.get("altered") and entry["step"] < step]
    folder.begin(step, {**facts, "fork": fork | dict(origin), **({"resumes": altered} if altered else {})})
    for row in logs.metrics:
        folder.logs.add_step(row["step"], row, [])
    # The other run may have made its last evaluation only because it ended there.
    is_due = bool(config.eval.every) and step % config.eval.every == 0
    for row in (row for row in logs.evaluations if row["step"] < step or is_due):
        folder.logs.add_evaluation(row["step"], row, [], logs.rates_at(row["step"]))
    for path in (source / "samples").glob("*.jsonl"):
        named = re.fullmatch(r"(step|eval)-(\d+)", path.stem)
        if named and int(named[2]) <= step - (named[1] == "eval" and not is_due):
            shutil.copyfile(path, folder.path / "samples" / path.name)
    if base.warm_up_steps:
        with atomic_folder(folder.path / WARM_UP) as copy:
            shutil.copytree(source / WARM_UP, copy, ignore=shutil.ignore_patterns(LOCK), dirs_exist_ok=True)
    folder.logs.flush()
    for checkpoint in checkpoints:
        _copy_checkpoint(checkpoint, folder.checkpoints, _starting_beta(base, config))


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
