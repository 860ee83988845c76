"""What is audited: checkpoints of one run, and its config. All that can be refused without torch is refused here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config.data import PYTHON_ROWS
from grpo.config.loading import load_config
from grpo.config.schema import Config
from grpo.config.yaml_text import read_yaml
from grpo.errors import InputError
from grpo.runs.checkpoints import Checkpoint, DamageError, find_checkpoint
from grpo.runs.folder import WARM_UP, as_config, read_facts
from grpo.runs.resume import changed_settings, with_saved_defaults

# The jackknife leaves one batch out, and needs several pairs among the rest. The driver keeps 1.3 MB of each batch.
MIN_BATCHES, MAX_BATCHES = 4, 1024


@dataclass(frozen=True)
class Source:
    run: Path
    facts: dict[str, Any]  # its run.json
    config: Config  # its config.yaml, with the overrides
    checkpoints: list[Checkpoint]  # by step

    @property
    def warmed_up(self) -> Path | None:
        """The model that RL started from, and so the reference, if the run has a warm-up."""
        return self.run / WARM_UP / "model" if self.config.warm_up_steps else None


def find_source(paths: Sequence[Path], overrides: Sequence[str]) -> Source:
    """Each path is a checkpoint, or a run, which stands for its newest whole one."""
    if not paths:
        raise InputError("No run is given. Write grpo kl-audit RUN [KEY=VALUE]...")
    found = {each.path: each for each in map(_checkpoint, paths)}
    run, *others = dict.fromkeys(path.parent.parent for path in found)
    if others:
        raise InputError(f"The checkpoints are of several runs: {run} and {others[0]}. Audit one run at a time.")
    if (facts := read_facts(run / "run.json")).get("supervised"):
        raise InputError(f"{run} is a supervised warm-up, which has no reference. Give a run of `grpo train`.")
    source = Source(run, facts, _config(run, overrides), sorted(found.values(), key=lambda each: each.state.step))
    if source.warmed_up and not any(source.warmed_up.glob("*.safetensors")):
        raise InputError(f"{source.warmed_up}, the run's reference, is missing. Restore it.")
    return source


def _checkpoint(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run's folder, or one of its checkpoints.")
    try:
        found = find_checkpoint(path.resolve())
    except DamageError as damage:
        raise InputError(f"The checkpoint {path} is damaged: {damage}. Give another.") from damage
    if not found and (path / "run.json").is_file():
        raise InputError(f"The run {path} has no whole checkpoint. Restore one, or wait until it has saved.")
    if not found:
        raise InputError(f"{path} is neither a run nor a checkpoint. Give a folder with run.json, or one of its steps.")
    if not all((found.path.parent.parent / name).is_file() for name in ("run.json", "config.yaml")):
        raise InputError(
            f"{path} lacks its run's run.json or config.yaml, which name the prompts and the reference. Restore them, "
            "or put the checkpoint back into the run's checkpoints/."
        )
    return found


def _config(run: Path, overrides: Sequence[str]) -> Config:
    saved = as_config(read_yaml(run / "config.yaml"))
    try:
        config = with_saved_defaults(load_config(run / "config.yaml", overrides), run)
    except InputError as error:
        error.add_note("The audit reads the run's config.yaml. To replace a setting, add KEY=VALUE to the command.")
        raise
    for change in changed_settings(saved, config):
        if change.key.startswith(("lora.", "supervised.steps")):
            raise InputError(f"{change.text}. The checkpoint and its reference depend on it. Remove that override.")
    for key in ("train", "eval"):
        if any(each.path == PYTHON_ROWS for each in getattr(config.data, key) or []):
            raise InputError(f"The run's data.{key} came from Python, and is not saved. Add data.{key}=FILE.")
    if config.rollout.group_size < 2:
        raise InputError("The leave-one-out baseline needs a group, and the run has none. Add rollout.group_size=2.")
    return config
