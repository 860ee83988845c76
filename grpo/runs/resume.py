"""MERGED: Deciding whether, and from where, a run goes on.

What differs between a saved run and the one that is to resume it, and whether that alters the experiment.
"""

import logging
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

from grpo.config.data import PYTHON_ROWS
from grpo.config.schema import Config
from grpo.config.yaml_text import read_yaml
from grpo.errors import InputError
from grpo.runs.fingerprints import same_content
from grpo.runs.folder import RunFolder, now
from grpo.runs.saved_config import as_config, comparable, flat
from rewards.settings import OBJECT_MARK

logger = logging.getLogger(__name__)

# These change no weight and no measurement.
FREE = (
    *("train.steps", "train.passes", "train.max_skipped_steps", "checkpoint.*", "recovery.*", "sync.*", "eval.every"),
    *("logging.*", "cluster.*", "profile"),
    *(f"rewards.?*.{key}" for key in ("start_timeout", "workers", "max_failure_rate", "retries", "secrets")),
    # Where things are. What they hold is compared by fingerprint.
    *("model.name", "model.reference", "model.trust_remote_code", "data.train.*.path", "data.eval.*.path"),
    *("model.revision", "model.adapter", "data.chat_template"),
)
# These are often mended between a failure and the resume, and may or may not change a reward.
UNKNOWN = tuple(f"rewards.?*.{key}" for key in ("timeout", "memory_gib", "request_timeout", "url", "headers.*"))
# These change rounding, or which samples are drawn, but not what is computed or what they are drawn from.
ROUNDING = (
    "learner.*",
    "rollout.engine_args.*",
    *(
        f"rollout.{key}"
        for key in ("engine", "workers", "tensor_parallel", "threads", "max_concurrent", "kv_cache_gib")
    ),
)
ROUNDING_FACTS = ("engine", "versions.*", "hardware.*")


Effect = Literal["none", "rounding", "unknown", "experiment"]


@dataclass(frozen=True)
class Change:
    key: str
    text: str
    effect: Effect


def changed_settings(before: Config, after: Config) -> list[Change]:
    effects: dict[Effect, tuple[str, ...]] = {"none": FREE, "unknown": UNKNOWN, "rounding": ROUNDING}
    return [
        Change(key, text, next((effect for effect, keys in effects.items() if _matches(key, keys)), "experiment"))
        for key, text in _differences(comparable(before), comparable(after))
    ]


def changed_facts(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    """Between two versions of run.json."""
    changes = []
    for key, text in _differences(before, after):
        if key.startswith("fingerprints."):
            key = key.removeprefix("fingerprints.")
            if same_content(*((facts.get("fingerprints") or {}).get(key) for facts in (before, after))):
                continue
            effect: Effect = "unknown" if key.startswith("rewards.") else "experiment"
            changes.append(Change(key, f"{key}: its content has changed", effect))
        elif key == "dtype" or _matches(key, ROUNDING_FACTS):
            changes.append(Change(key, text, "experiment" if key == "dtype" else "rounding"))
    return changes


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    old, new = dict(flat(before)), dict(flat(after))
    for key in old | new:
        if old.get(key) != new.get(key):
            yield key, f"{key}: {old.get(key)!r} in the run, {new.get(key)!r} now"


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    own_setting = key.startswith("rewards.") and key.split(".")[2] == "settings"
    return not own_setting and any(fnmatch(key, pattern) for pattern in patterns)


class Resume:
    """Reads the folder, and changes nothing in it. A new run is one that resumes from step 0."""

    def __init__(self, folder: RunFolder, allow_changes: bool) -> None:
        self.folder, self.allow_changes = folder, allow_changes
        self.config, self.changes = as_config(folder.settings), list[Change]()
        saved, metrics = folder.path / "config.yaml", folder.path / "metrics.jsonl"
        # A run that never finished a step has nothing to lose, and may start again with any settings.
        self.has_past = bool(folder.facts) and bool(
            folder.checkpoints.steps() or (metrics.exists() and metrics.stat().st_size)
        )
        if self.has_past:
            if not saved.is_file():
                raise InputError(f"{saved} is missing, so the run's settings are unknown. Restore it.")
            before = read_yaml(saved)
            if isinstance(before, dict):  # a value that has only now been declared secret has not changed
                before = folder.secrets.hide(before)
            self._judge(changed_settings(as_config(before), self.config))
        self.checkpoint = folder.checkpoints.newest_whole() if self.has_past else None
        self.step = self.checkpoint.state.step if self.checkpoint else 0
        if self.has_past and (prompts := folder.facts.get("training_prompts")):
            self.config = self.config.with_steps(self.config.train.steps_for(prompts))
        # With train.passes, the length of a run that did not record its prompts is known only once they are read.
        self.knows_length = not self.config.train.passes or (self.has_past and "training_prompts" in folder.facts)
        self.is_finished = self.knows_length and self._is_finished()
        if self.is_finished:
            self.step = self.config.train.steps
        elif self.knows_length:
            self._check_length(self.config.train.steps)
        if not self.is_finished and folder.facts.get("model_step") and not self.checkpoint and not allow_changes:
            raise InputError(
                f"{folder.path} has a final model and no whole checkpoint, so it could only start again. Train on "
                "from its model with model.name in a new output_dir, or add --allow-changes to replace the run."
            )
        if self.step and (missing := folder.logs.read(self.step)) and not allow_changes:
            raise InputError(
                f"{folder.path / 'metrics.jsonl'} has lost step {missing[0]}. Restore it, or add --allow-changes."
            )

    def _check_length(self, steps: int) -> None:
        if steps < self.step:
            length = "train.passes comes to" if self.config.train.passes else "train.steps is"
            raise InputError(f"{length} {steps}, and the run has done {self.step}. Raise it.")

    def _is_finished(self) -> bool:
        """Also without its checkpoints, which are often removed to save space."""
        facts, model = self.folder.facts, self.folder.path / "model"
        if facts.get("status") != "finished" or facts.get("model_step") != self.config.train.steps:
            return False
        if self.checkpoint and self.step == self.config.train.steps:  # from which a damaged model is made again
            return _sizes(model) == _sizes(self.checkpoint.path / "model")
        return model.is_dir()

    def pinned_revisions(self) -> dict[str, str]:
        """The hub's models may have moved on since the run began."""
        facts, changed = self.folder.facts if self.has_past else {}, {change.key for change in self.changes}
        changed |= {"model.name"} if "model.revision" in changed else set()
        keys = {"model.name": "model_revision", "model.reference": "reference_revision"}
        return {key: facts[fact] for key, fact in keys.items() if facts.get(fact) and key not in changed}

    def compare(self, facts: dict[str, Any]) -> None:
        """`facts` are those for run.json, which are known only once the model and the data have been read."""
        if self.has_past:
            self._judge(changed_facts({key: self.folder.facts.get(key) for key in facts}, facts))
            self._check_shapes(facts)
            self._check_length(self.config.train.steps_for(facts["training_prompts"]))

    def begin(self, facts: dict[str, Any]) -> None:
        self.compare(facts)
        if self.has_past:
            self._report()
            changes = [self.folder.secrets.scrub(change.text) for change in self.changes]
            entry = {"at": now(), "step": self.step, "changes": changes}
            entry["altered"] = self.step > 0 and any(change.effect == "experiment" for change in self.changes)
            facts = facts | {"resumes": [*self.folder.facts.get("resumes", []), entry]}
        self.folder.begin(self.step, facts)

    def _judge(self, changes: list[Change]) -> None:
        self.changes += changes
        if (refused := [c.text for c in changes if c.effect == "experiment"]) and not self.allow_changes:
            raise InputError(
                f"Resuming {self.folder.path} would alter its experiment:\n"
                + "".join(f"  {t}\n" for t in refused)
                + "Put that back, choose a new output_dir, or add --allow-changes to go on regardless."
            )

    def _check_shapes(self, facts: dict[str, Any]) -> None:
        if self.checkpoint and facts["parameters"] != self.folder.facts.get("parameters"):
            raise InputError("model.name: the run's checkpoints are of a model of another size. Start a new run.")
        keys = [change.key for change in self.changes if change.key.startswith("lora.")]
        keys += [
            change.key for change in self.changes if (change.key, change.effect) == ("model.adapter", "experiment")
        ]
        if self.checkpoint and keys:
            raise InputError(f"{keys[0]}: the run's checkpoints were made with another value. Start a new run.")

    def _report(self) -> None:
        consequences = {
            "experiment": "this alters the experiment",
            "unknown": "if rewards differ now, so does the experiment",
            "rounding": "the run will not be bit-identical to one without that",
        }
        for change in self.changes:
            if change.effect != "none":
                logger.warning(f"{change.text}: {consequences[change.effect]}.")
        for place in self.folder.secrets.undeclared:
            key = ".".join(map(str, ("rewards", *place)))
            logger.warning(f"{key}: the run kept its value secret, so it stays so, and a change would go unnoticed.")
        scheduled = self.config.train.schedule != "constant" or self.config.algorithm.kl.final_beta is not None
        if scheduled and self.step and any(change.key in ("train.steps", "train.passes") for change in self.changes):
            logger.warning("train.steps has changed, so the schedules go on as if the run had always had that many.")


def _sizes(model: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in model.glob("*.safetensors")}


def program() -> str:
    beside_python = Path(sys.executable).with_name("grpo")
    return str(beside_python) if beside_python.exists() else "grpo"


def how_to_resume(folder: RunFolder, source: Any, overrides: Sequence[str]) -> str:
    """From the run's own config.yaml, which works in any folder, unless that had to leave something out."""
    start = [program(), "train"]
    end = [f"output_dir={folder.path}", "--resume"]
    has_objects = any(str(reward.get("function")).startswith(OBJECT_MARK) for reward in folder.settings["rewards"])
    has_objects |= PYTHON_ROWS in repr(folder.settings["data"])
    if has_objects or (folder.secrets.written and not isinstance(source, str | Path)):
        return f"the same call of grpo.train, with resume=True and the override {end[0]!r}"
    if folder.secrets.written:
        rest = [override for override in overrides if not override.startswith("output_dir=")]
        return f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join([*start, str(source), *rest, *end])}"
    return shlex.join([*start, str(folder.path / "config.yaml"), *end])
