"""A run's folder: writing and reading run.json and config.yaml. docs/runs.md has the format."""

import contextlib
import copy
import json
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from grpo.cluster.timeline import join_spans, recording
from grpo.config.error_messages import explain
from grpo.config.paths import rename_code
from grpo.config.presets import with_defaults
from grpo.config.rollout import USUAL_CONCURRENCY
from grpo.config.schema import Config
from grpo.config.yaml_text import dump_yaml, read_yaml
from grpo.errors import InputError, logger
from grpo.runs.checkpoints import FORMAT_VERSION, Checkpoints
from grpo.runs.files import OutputFolder, new_folder, remove_partial_files, write_text
from grpo.runs.logs import Logs
from grpo.runs.secrets import SavedConfig, find_secrets
from rewards.code_names import OBJECT_MARK

WARM_UP = "supervised"  # within a run's folder, the run folder of its warm-up


class RunFolder(OutputFolder):
    kind = "run"
    needs_resume = "is in use, and a run is never overwritten. Choose another, or add --resume to go on with that run."
    holds_other_files = "is in use, holds no run, and is never overwritten. Choose another."

    def __init__(self, config: Config, resume: bool, is_supervised: bool = False) -> None:
        """A folder that `is_supervised` holds only a warm-up."""
        super().__init__(Path(config.output_dir or "runs").absolute(), bool(config.output_dir), resume)
        self._config, self.secrets, self.is_supervised = config, find_secrets(config), is_supervised
        self.facts: dict[str, Any] = {}  # the content of run.json
        self._set_path(self.path)

    @property
    def settings(self) -> dict[str, Any]:
        """The content of config.yaml: the config without its secrets and without output_dir."""
        return self.secrets.hide(self._config.model_dump(exclude={"output_dir"}))

    def __enter__(self) -> Self:
        super().__enter__()
        if self.existed:
            self.facts = read_facts(self.path / "run.json")
            if (was_supervised := bool(self.facts.get("supervised"))) != self.is_supervised:
                self.__exit__()
                command = "sft" if was_supervised else "train"
                raise InputError(
                    f"output_dir: {self.path} holds a run of `grpo {command}`. Use that, or another folder."
                )
            self.secrets = self.logs.secrets = find_secrets(self._config, self._saved_config())
            for folder in (self.path, self.checkpoints.folder):  # before the check for free disk space
                remove_partial_files(folder)
        return self

    def begin(self, step: int, facts: dict[str, Any]) -> None:
        """Creates or takes over the folder, and sets aside all that was saved or logged after `step`."""
        if not self.is_named:
            self._set_path(new_folder(self.path))
        if not self.existed:
            self.create()
        kept = {key: value for key, value in self.facts.items() if key not in ("ended", "error")}
        self.facts = {"format_version": FORMAT_VERSION, "started": now()} | kept
        self.facts["secret_variables"] = self.secrets.variables
        self.facts |= {"supervised": True} if self.is_supervised else {}
        self.update(**facts, status="running")  # written first, because run.json marks a folder as a run's
        write_text(self.path / "config.yaml", dump_yaml(self.settings))
        for name in ("logs", "samples", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)
        self.checkpoints.set_aside_after(step)
        self.logs.drop_after(step or -1)

    def update(self, **facts: Any) -> None:
        self.facts |= facts
        write_text(self.path / "run.json", json.dumps(self.facts, indent=2) + "\n")

    def count_seconds(self, phase: str, since: float) -> None:
        """Adds to the time that run.json records for a phase outside the steps, such as saving."""
        spent = self.facts.get("seconds", {})
        self.update(seconds=spent | {phase: round(spent.get(phase, 0) + time.perf_counter() - since, 3)})

    @contextlib.contextmanager
    def recording_outcome(self) -> Iterator[None]:
        """Writes to run.json whether the block finished, failed or was interrupted."""
        try:
            yield
        except BaseException as error:
            try:
                if isinstance(error, KeyboardInterrupt):
                    self.update(status="interrupted", ended=now())
                else:
                    self.update(status="failed", error=self.secrets.scrub(str(error)), ended=now())
            except OSError as another:  # it must not hide why the run ended
                logger.warning(f"run.json could not be updated: {another.strerror}.")
            raise
        self.update(status="finished", ended=now())

    @contextlib.contextmanager
    def recording_timeline(self, wanted: bool) -> Iterator[None]:
        try:
            with recording(self.path / "logs" / "driver" if wanted else None):
                yield
        finally:
            try:
                if wanted:
                    write_text(self.path / "timeline.json", join_spans(self.path / "logs"))
            except OSError as error:  # it must not hide why the run ended
                logger.warning(f"timeline.json could not be written: {error.strerror}.")

    def _set_path(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / "checkpoints")
        self.logs = Logs(path, self.secrets)

    def _saved_config(self) -> SavedConfig:
        try:
            return SavedConfig(read_yaml(self.path / "config.yaml"), self.facts.get("secret_variables"))
        except (InputError, OSError):  # a resume reports it, if the run has anything to lose
            return SavedConfig()


def read_facts(path: Path) -> dict[str, Any]:
    """Reads run.json or ablation.json, and refuses a format that is newer than this release."""
    try:
        facts = json.loads(path.read_bytes())
        if (version := facts["format_version"]) <= FORMAT_VERSION:
            return facts
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not grpo's ({error!r}). Restore it, or start a new run.") from error
    raise InputError(f"{path.parent} has format version {version}, and this grpo reads {FORMAT_VERSION}. Upgrade it.")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def as_config(settings: Any) -> Config:
    """Validates the content of a saved config.yaml, so that keys which an older release lacked get their defaults.

    Thinning is then off. Code that was given as a Python object cannot be loaded again, and goes by its name.
    """

    def loadable(name: str) -> str:
        is_object = name.startswith(OBJECT_MARK)
        return "object:" + re.sub(r"^(?=\d)|\W", "_", name.rpartition(":")[2]) if is_object else name

    try:
        rename_code(settings := copy.deepcopy(settings), loadable)
        config = Config.model_validate(with_defaults({"algorithm": {"thinning": False}}, settings))
    except ValidationError as error:
        raise InputError(f"The run's config.yaml is not valid:\n{explain(error)}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The run's config.yaml is damaged ({error!r}). Restore it.") from error
    kl = config.algorithm.kl
    if kl.enters or kl.is_exact or not kl.in_reward:
        return config
    saved = kl.model_copy(update={"enters": "before-baseline"})  # which is what null stands for in this file
    return config.model_copy(update={"algorithm": config.algorithm.model_copy(update={"kl": saved})})


def comparable(config: Config) -> dict[str, Any]:
    """The settings by dotted key, normalised for comparison. The folders of the user's code are left out."""
    settings = config.model_dump(exclude={"output_dir"})
    for key in ("train", "eval"):
        settings["data"][key] = [source.model_dump() for source in getattr(config.data, key) or []]
    if config.supervised:
        settings["supervised"]["data"] = [source.model_dump() for source in config.supervised.data]
    settings["eval"] |= {"top_p": config.eval_top_p, "top_k": config.eval_top_k}
    for key in (key for key in ("temperature", "max_new_tokens") if settings["eval"][key] is None):
        settings["eval"][key] = settings["rollout"][key]
    algorithm, kl = config.algorithm, settings["algorithm"]["kl"]
    if kl["enters"] == (algorithm.usual_order if algorithm.kl.in_reward else "after-scaling"):
        kl["enters"] = None
    if algorithm.kl.by_sequence == algorithm.kl.model_copy(update={"level": None}).by_sequence:
        kl["level"] = None
    # What is left to the hardware counts as on a CPU. What GPUs made of it is among the facts of run.json.
    settings["learner"]["workers"], settings["rollout"]["workers"] = (
        config.learner.workers or 1,
        config.rollout.workers or 1,
    )
    settings["rollout"]["max_concurrent"] = config.rollout.max_concurrent or USUAL_CONCURRENCY
    for reward in settings["rewards"]:
        reward["function"] = reward.get("function") or ""
    rename_code(settings, lambda name: name.rpartition("/")[2])
    return dict(flatten(settings))


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted keys and values of nested mappings, and of lists of mappings."""
    entries = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if isinstance(value, Mapping) or entries:
        for key, item in enumerate(value) if entries else value.items():
            yield from flatten(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
