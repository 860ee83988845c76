"""A run's folder: claiming it, and writing and reading run.json and config.yaml. docs/runs.md has the format."""

import contextlib
import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from grpo.cluster.timeline import join_spans, recording
from grpo.config.error_messages import explain
from grpo.config.schema import Config
from grpo.config.yaml_text import dump_yaml, read_yaml
from grpo.errors import InputError
from grpo.runs.checkpoints import FORMAT_VERSION, Checkpoints
from grpo.runs.files import check_writable, is_empty, new_folder, remove_partial_files, take_lock, write_text
from grpo.runs.logs import Logs
from grpo.runs.secrets import SavedRewards, find_secrets
from rewards.settings import OBJECT_MARK

logger = logging.getLogger(__name__)


class RunFolder:
    """A context manager. Nothing is created before `begin`, so a run that is refused leaves no trace."""

    def __init__(self, config: Config, resume: bool) -> None:
        if resume and not config.output_dir:
            raise InputError("--resume needs an output_dir, to know which run to go on with. Set one.")
        self.resume, self.is_named = resume, bool(config.output_dir)
        self._config, self.secrets = config, find_secrets(config)
        self._lock: contextlib.ExitStack | None = None
        self.facts: dict[str, Any] = {}  # the content of run.json
        self._set_path(Path(config.output_dir or "runs").absolute())

    @property
    def settings(self) -> dict[str, Any]:
        """The content of config.yaml: the config without its secrets and without output_dir."""
        return self.secrets.hide(self._config.model_dump(exclude={"output_dir"}))

    def __enter__(self) -> Self:
        if self.is_named and self.path.exists():
            self._check_content()
        check_writable(self.path)
        if self.is_named and (self.path / "run.json").exists():
            self._lock = take_lock(self.path)
            self.facts = read_facts(self.path / "run.json")
            self.secrets = self.logs.secrets = find_secrets(self._config, self._saved_rewards())
            for folder in (self.path, self.checkpoints.folder):  # before the check for free disk space
                remove_partial_files(folder)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.close()

    def begin(self, step: int, facts: dict[str, Any]) -> None:
        """Creates or takes over the folder, and sets aside all that was saved or logged after `step`."""
        if not self.is_named:
            self._set_path(new_folder(self.path))
        if not self._lock:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = take_lock(self.path)
            if (self.path / "run.json").exists():
                raise InputError(f"output_dir: another run has just taken {self.path}. Choose another.")
        kept = {key: value for key, value in self.facts.items() if key not in ("ended", "error")}
        self.facts = {"format_version": FORMAT_VERSION, "started": now()} | kept
        self.facts["secret_variables"] = self.secrets.variables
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

    def _saved_rewards(self) -> SavedRewards:
        try:
            return SavedRewards(read_yaml(self.path / "config.yaml")["rewards"], self.facts.get("secret_variables"))
        except (InputError, OSError, KeyError, TypeError):  # a resume reports it, if the run has anything to lose
            return SavedRewards()

    def _check_content(self) -> None:
        if (self.path / "run.json").exists():
            if not self.resume:
                raise InputError(
                    f"output_dir: {self.path} is in use, and a run is never overwritten. Choose another, or add "
                    "--resume to go on with that run."
                )
        elif not is_empty(self.path):
            raise InputError(
                f"output_dir: {self.path} is in use, holds no run, and is never overwritten. Choose another."
            )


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

    A reward that was given as a Python object cannot be loaded again, and is represented by its name.
    """
    try:
        rewards = [
            reward | {"function": "object:" + re.sub(r"^(?=\d)|\W", "_", reward["function"].rpartition(":")[2])}
            if str(reward.get("function")).startswith(OBJECT_MARK)
            else reward
            for reward in settings["rewards"]
        ]
        return Config.model_validate(settings | {"rewards": rewards})
    except ValidationError as error:
        raise InputError(f"The run's config.yaml is not valid:\n{explain(error)}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The run's config.yaml is damaged ({error!r}). Restore it.") from error


def comparable(config: Config) -> dict[str, Any]:
    """The settings by dotted key, normalised for comparison. The folder of a reward's file is left out."""
    settings = config.model_dump(exclude={"output_dir"})
    for key in ("train", "eval"):
        settings["data"][key] = [source.model_dump() for source in getattr(config.data, key) or []]
    settings["eval"] |= {"top_p": config.eval_top_p, "top_k": config.eval_top_k}
    for reward in settings["rewards"]:
        reward["function"] = (reward.get("function") or "").rpartition("/")[2]
    return dict(flatten(settings))


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted keys and values of nested mappings, and of lists of mappings."""
    entries = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if isinstance(value, Mapping) or entries:
        for key, item in enumerate(value) if entries else value.items():
            yield from flatten(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
