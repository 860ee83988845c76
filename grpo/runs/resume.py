"""Resuming a run: finding the checkpoint to go on from, and refusing changes that would alter the experiment."""

import shlex
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from grpo.config.data import PYTHON_ROWS
from grpo.config.keys import is_marked
from grpo.config.schema import Config
from grpo.config.supervised import SHARED_WITH_RL
from grpo.config.yaml_text import read_yaml
from grpo.errors import InputError, logger
from grpo.runs.fingerprints import TEMPLATE, same_content, saved_template_fingerprint
from grpo.runs.folder import WARM_UP, RunFolder, as_config, comparable, flatten, now
from rewards.code_names import OBJECT_MARK
from rewards.marks import Mark
from rewards.settings import Http

ROUNDING_FACTS = ("engine", "versions.", "hardware.")  # of run.json

Effect = Literal["none", "rounding", "unknown", "mended", "experiment"]
# A resume may change the settings that have one of these marks.
EFFECTS: dict[Mark, Effect] = {
    Mark.NOTHING | Mark.DURATION | Mark.FILES: "none",
    Mark.UNKNOWN: "unknown",
    Mark.ROUNDING: "rounding",
}


@dataclass(frozen=True)
class Change:
    key: str
    text: str
    effect: Effect


class Resume:
    """Decides from which step a run goes on. A new run resumes from step 0. Only `begin` writes to the folder."""

    def __init__(self, folder: RunFolder, allow_changes: bool) -> None:
        self.folder, self.allow_changes = folder, allow_changes
        self.config, self.changes = as_config(folder.settings), list[Change]()
        # A run that never finished a step has nothing to lose, and may start again with any settings.
        self.has_past = bool(folder.facts) and _has_done_a_step(folder)
        self.saved_in_clear = False
        if self.has_past:
            saved = _saved_settings(folder)
            hidden = folder.secrets.hide(saved) if isinstance(saved, dict) else saved  # only now secret, but the same
            self.saved_in_clear = hidden != saved
            self._accept(changed_settings(as_config(hidden), self.config))
        self.config = self.config.for_warm_up() if folder.is_supervised else self.config
        self.checkpoint = folder.checkpoints.newest_intact() if self.has_past else None
        self.step = self.checkpoint.state.step if self.checkpoint else 0
        if self.has_past and (prompts := folder.facts.get("training_prompts")):
            self.config = self.config.with_steps(self.config.train.steps_for(prompts))
        # With train.passes, the length of a run that did not record its prompts is known only once they are read.
        knows_length = not self.config.train.passes or (self.has_past and "training_prompts" in folder.facts)
        self.is_finished = knows_length and self._is_finished()
        if self.is_finished:
            self.step = self.config.train.steps
        elif knows_length:
            self._check_length(self.config.train.steps)
        self._check_nothing_is_lost()

    @property
    def length_key(self) -> str:
        if self.folder.is_supervised:
            return "supervised.steps"
        return "train.passes" if self.config.train.passes else "train.steps"

    @property
    def earlier_data(self) -> str | None:
        """The fingerprint of the training data, if the run is from before run.json had `pass_rewards`."""
        facts = self.folder.facts if self.has_past and "pass_rewards" not in self.folder.facts else {}
        return facts.get("fingerprints", {}).get("data.train")

    def pinned_revisions(self) -> dict[str, str]:
        """The hub revisions that the run began with, by config key. The hub may have newer ones by now."""
        return pinned_revisions(self.folder.facts if self.has_past else {}, self.changes)

    def compare(self, facts: dict[str, Any], mended: Mapping[str, str] = {}) -> None:
        """Compares what is about to go into run.json with what is there. This needs the model and data to be read.

        `mended` says, by config key, what now differs for a run from before run.json had `pass_rewards`.
        """
        if self.has_past:
            before = {key: self.folder.facts.get(key) for key in facts}
            excused = {} if "pass_rewards" in self.folder.facts else self._upgrade(before, facts, mended)
            self._accept([change for change in changed_facts(before, facts) if change.key not in excused])
            self._check_shapes(facts)
            self._check_length(self.config.train.steps_for(facts["training_prompts"]))

    def begin(self, facts: dict[str, Any], mended: Mapping[str, str] = {}) -> None:
        """Records the resume and its changes in run.json, and takes over the folder."""
        self.compare(facts, mended)
        if self.has_past:
            self._log_changes()
            changes = [self.folder.secrets.scrub(change.text) for change in self.changes]
            entry = {"at": now(), "step": self.step, "changes": changes}
            entry["altered"] = self.step > 0 and any(
                change.effect in ("experiment", "mended") for change in self.changes
            )
            facts = facts | {"resumes": [*self.folder.facts.get("resumes", []), entry]}
        self.folder.begin(self.step, facts)

    def _upgrade(self, before: dict[str, Any], facts: Mapping[str, Any], mended: Mapping[str, str]) -> dict[str, str]:
        """Completes the facts of such a run, whose template is only beside its weights, and records what is mended."""
        if template := facts.get("fingerprints", {}).get(TEMPLATE):
            saved = saved_template_fingerprint((self.checkpoint or self.folder).path / "model")
            before["fingerprints"] = {TEMPLATE: saved or template} | self.folder.facts.get("fingerprints", {})
        found = {**mended, **mended_rewards(self.config)}
        if any(value for row in self.folder.logs.metrics for key, value in row.items() if key.startswith("failed/")):
            found["rewards"] = "a sample on which one fails now ranks no higher than any that was scored"
        self._accept([Change(key, f"{key}: {text}", "mended") for key, text in found.items()])
        return found

    def _check_nothing_is_lost(self) -> None:
        folder, allow_changes = self.folder, self.allow_changes
        if not self.is_finished and folder.facts.get("model_step") and not self.checkpoint and not allow_changes:
            raise InputError(
                f"{folder.path} has a final model and no whole checkpoint, so it could only start again. Train on "
                "from its model with model.name in a new output_dir, or add --allow-changes to replace the run."
            )
        if not self.is_finished and not self.checkpoint and (origin := folder.facts.get("fork", {}).get("checkpoint")):
            raise InputError(
                f"{folder.path} has no whole checkpoint. Give --from {origin} again, with a new output_dir."
            )
        is_rl = self.checkpoint and not (self.is_finished or folder.is_supervised)
        if is_rl and self.config.warm_up_steps and not any((folder.path / WARM_UP / "model").glob("*.safetensors")):
            raise InputError(
                f"{folder.path / WARM_UP / 'model'} is missing, and a run with a warm-up needs it as its reference. "
                "Restore it, or start a new run."
            )
        if self.step and (missing := folder.logs.read(self.step)) and not allow_changes:
            raise InputError(
                f"{folder.path / 'metrics.jsonl'} has lost step {missing[0]}. Restore it, or add --allow-changes."
            )

    def _check_length(self, steps: int) -> None:
        if steps < self.step:
            length = f"{self.length_key} {'comes to' if self.config.train.passes else 'is'}"
            raise InputError(f"{length} {steps}, and the run has done {self.step}. Raise it.")

    def _is_finished(self) -> bool:
        """A finished run needs no checkpoints, which are often removed to save space."""
        facts, model = self.folder.facts, self.folder.path / "model"
        if facts.get("status") != "finished" or facts.get("model_step") != self.config.train.steps:
            return False
        if self.checkpoint and self.step == self.config.train.steps:  # a damaged model/ is copied again from it
            return _weight_sizes(model).items() >= _weight_sizes(self.checkpoint.path / "model").items()
        return model.is_dir()

    def _accept(self, changes: list[Change]) -> None:
        """Records the changes, and refuses those that alter the experiment unless the user has allowed them."""
        if self.folder.is_supervised:
            changes = [
                replace(change, effect="none") if change.key == "supervised.steps" else change
                for change in changes
                if concerns_warm_up(change.key)
            ]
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
        if any(change.key == "model.adapter" and change.effect == "experiment" for change in self.changes):
            keys.append("model.adapter")
        if self.checkpoint and keys:
            raise InputError(f"{keys[0]}: the run's checkpoints were made with another value. Start a new run.")

    def _log_changes(self) -> None:
        consequences = {
            "experiment": "this alters the experiment",
            "mended": "an earlier version had this wrong, and the run goes on with the right behaviour",
            "unknown": "if rewards differ now, so does the experiment",
            "rounding": "the run will not be bit-identical to one without that",
        }
        for change in self.changes:
            if change.effect == "unknown" and change.key.startswith("algorithm."):
                logger.warning(f"{change.text}: if the objective differs now, so does the experiment.")
            elif change.key == "checkpoint.keep" and len(self.folder.checkpoints.steps()) > self.config.checkpoint.keep:
                logger.warning(f"{change.text}, so older checkpoints will be removed.")
            elif change.effect != "none":
                logger.warning(f"{change.text}: {consequences[change.effect]}.")
        for place in self.folder.secrets.undeclared:
            key = ".".join(map(str, place))
            logger.warning(f"{key}: the run kept its value secret, so it stays so, and a change would go unnoticed.")
        if self.saved_in_clear:
            names = ", ".join(self.folder.secrets.variables)
            logger.warning(f"config.yaml held a secret, which is now taken out. To use that file, set {names}.")
        keys = [change.key for change in self.changes]
        scheduled = self.config.train.schedule != "constant" or self.config.algorithm.kl.final_beta is not None
        if scheduled and self.step and any(is_marked(key, Mark.DURATION) or key == self.length_key for key in keys):
            logger.warning(f"{self.length_key} has changed, so the schedules go on as if it had always been so.")


def pinned_revisions(facts: Mapping[str, Any], changes: Sequence[Change]) -> dict[str, str]:
    changed = {change.key for change in changes}
    changed |= {f"{section}.name" for section in ("model", "teacher") if f"{section}.revision" in changed}
    keys = {"model.name": "model_revision", "model.reference": "reference_revision", "teacher.name": "teacher_revision"}
    return {key: facts[fact] for key, fact in keys.items() if facts.get(fact) and key not in changed}


def concerns_warm_up(key: str) -> bool:
    return key.removeprefix("train.") in SHARED_WITH_RL or not is_marked(key, Mark.TRAINING | Mark.DURATION)


def mended_rewards(config: Config) -> dict[str, str]:
    """How the built-in rewards differ from those of a run whose run.json has no `pass_rewards`, by config key."""
    found = {}
    for index, reward in enumerate(config.rewards):
        reads_answer = reward.name in ("exact_match", "reasoning_gym")
        if reward.name in ("math", "multiple_choice", "code"):
            found[f"rewards.{index}"] = f"{reward.title} now judges some samples otherwise. CHANGELOG.md says which"
        elif (reads_answer or getattr(reward, "compare", False)) and not reward.require_finished:
            found[f"rewards.{index}"] = f"{reward.title} now pays a sample that was cut off only for a marked answer"
        elif isinstance(reward, Http):
            found[f"rewards.{index}"] = f"an outage of the server of {reward.title} now leaves a sample unscored"
    return found


def how_to_resume(folder: RunFolder, source: Any, overrides: Sequence[str]) -> str:
    """The command that resumes the run. It uses the saved config.yaml, unless that lacks a secret or an object."""
    start = [program(), command := "sft" if folder.is_supervised else "train"]
    end = [f"output_dir={folder.path}", "--resume"]
    has_objects = any(mark in repr(folder.settings) for mark in (OBJECT_MARK, PYTHON_ROWS))
    if has_objects or (folder.secrets.written and not isinstance(source, str | Path)):
        return f"the same call of grpo.{command}, with resume=True and the override {end[0]!r}"
    if folder.secrets.written:
        rest = [override for override in overrides if not override.startswith("output_dir=")]
        return f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join([*start, str(source), *rest, *end])}"
    return shlex.join([*start, str(folder.path / "config.yaml"), *end])


def program() -> str:
    """The `grpo` command of this installation, which may not be on the PATH."""
    beside_python = Path(sys.executable).with_name("grpo")
    return str(beside_python) if beside_python.exists() else "grpo"


def changed_settings(before: Config, after: Config) -> list[Change]:
    return [
        Change(key, text, next((effect for mark, effect in EFFECTS.items() if is_marked(key, mark)), "experiment"))
        for key, text in _differences(comparable(before), comparable(after))
    ]


def changed_facts(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    """Compares two versions of run.json."""
    changes = []
    for key, text in _differences(before, after):
        if key.startswith("fingerprints."):
            key = key.removeprefix("fingerprints.")
            if same_content(*((facts.get("fingerprints") or {}).get(key) for facts in (before, after))):
                continue
            is_code = key.startswith(("rewards.", "algorithm.")) or key.endswith("environment.files")
            effect: Effect = "unknown" if is_code else "experiment"
            changes.append(Change(key, f"{key}: its content has changed", effect))
        elif key == "dtype" or key.startswith(ROUNDING_FACTS):
            changes.append(Change(key, text, "experiment" if key == "dtype" else "rounding"))
    return changes


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    old, new = dict(flatten(before)), dict(flatten(after))
    for key in old | new:
        if old.get(key) != new.get(key):
            yield key, f"{key}: {old.get(key)!r} in the run, {new.get(key)!r} now"


def _has_done_a_step(folder: RunFolder) -> bool:
    metrics = folder.path / "metrics.jsonl"
    return bool(folder.checkpoints.steps()) or (metrics.exists() and metrics.stat().st_size > 0)


def _saved_settings(folder: RunFolder) -> Any:
    if not (path := folder.path / "config.yaml").is_file():
        raise InputError(f"{path} is missing, so the run's settings are unknown. Restore it.")
    return read_yaml(path)


def _weight_sizes(model: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in model.glob("*.safetensors")}


def with_saved_defaults(config: Config, folder: Path, dropped: Collection[str] = ()) -> Config:
    """Fills in, from the run in that folder, what the config leaves to a default that could harm or alter the run.

    `dropped` are keys of `checkpoint` that only the earlier command overrode, so the config's value is no change.
    """
    try:
        saved = as_config(read_yaml(folder / "config.yaml"))
    except (InputError, OSError):  # there is no run, or the resume will say what is wrong with it
        return config
    own, algorithm, train = config.checkpoint, config.algorithm, config.train
    checkpoint = saved.checkpoint.model_copy(update=own.model_dump(exclude_unset=True, exclude=set(dropped)))
    if checkpoint.keep_best not in config.best_metrics:
        checkpoint = checkpoint.model_copy(update={"keep_best": own.keep_best})
    if (
        algorithm.needs_updates
        and algorithm.name == saved.algorithm.name
        and "minibatches" not in train.model_fields_set
    ):
        train = train.model_copy(update={"minibatches": min(saved.train.minibatches, train.prompts_per_step)})
    if "thinning" not in algorithm.model_fields_set:
        algorithm = algorithm.model_copy(update={"thinning": saved.algorithm.thinning})
    order = "algorithm.kl.enters"
    if algorithm.kl.enters is None and algorithm.kl.term == saved.algorithm.kl.term and comparable(saved)[order]:
        algorithm = algorithm.model_copy(
            update={"kl": algorithm.kl.model_copy(update={"enters": saved.algorithm.kl.enters})}
        )
    return config.model_copy(update={"checkpoint": checkpoint, "algorithm": algorithm, "train": train})
