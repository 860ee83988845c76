"""A run's folder, held by one run at a time. docs/runs.md describes the format."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, Self

from grpo.cluster.timeline import join_spans, recording
from grpo.config.schema import Config
from grpo.config.yaml_text import dump_yaml, read_yaml
from grpo.errors import InputError
from grpo.runs.checkpoints import FORMAT_VERSION, Checkpoints
from grpo.runs.files import check_writable, is_empty, new_folder, remove_leftovers, take_lock, write_text
from grpo.runs.logs import Logs
from grpo.runs.secrets import Earlier, find_secrets

logger = logging.getLogger(__name__)


class RunFolder:
    """A context manager. Nothing is created before `begin`, so a run that is refused leaves no trace."""

    def __init__(self, config: Config, resume: bool) -> None:
        if resume and not config.output_dir:
            raise InputError("--resume needs an output_dir, to know which run to go on with. Set one.")
        self.resume, self.is_named = resume, bool(config.output_dir)
        self._config, self.secrets = config, find_secrets(config)
        self._lock: IO[str] | None = None
        self.facts: dict[str, Any] = {}  # run.json, if there is one
        self._locate(Path(config.output_dir or "runs").absolute())

    @property
    def settings(self) -> dict[str, Any]:
        """What config.yaml is to hold."""
        return self.secrets.hide(self._config.model_dump(exclude={"output_dir"}))

    def __enter__(self) -> Self:
        if self.is_named and self.path.exists():
            self._check_content()
        check_writable(self.path)
        if self.is_named and (self.path / "run.json").exists():
            self._lock = take_lock(self.path)
            self.facts = read_facts(self.path / "run.json")
            self.secrets = self.logs.secrets = find_secrets(self._config, self._earlier())
            for folder in (self.path, self.checkpoints.folder):  # now, as they may be what fills the disk
                remove_leftovers(folder)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.close()

    def begin(self, step: int, facts: dict[str, Any]) -> None:
        """Makes the folder that of a run which has done `step` steps."""
        if not self.is_named:
            self._locate(new_folder(self.path))
        if not self._lock:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = take_lock(self.path)
            if (self.path / "run.json").exists():
                raise InputError(f"output_dir: another run has just taken {self.path}. Choose another.")
        kept = {key: value for key, value in self.facts.items() if key not in ("ended", "error")}
        self.facts = {"format_version": FORMAT_VERSION, "started": now()} | kept
        self.facts["secret_variables"] = self.secrets.variables
        self.update(**facts, status="running")  # first: by this file a folder is known for a run's
        write_text(self.path / "config.yaml", dump_yaml(self.settings))
        for name in ("logs", "samples", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)
        self.checkpoints.set_aside_after(step)
        self.logs.drop_after(step or -1)

    def update(self, **facts: Any) -> None:
        self.facts |= facts
        write_text(self.path / "run.json", json.dumps(self.facts, indent=2) + "\n")

    def count_seconds(self, phase: str, since: float) -> None:
        """For what lies between the steps. It adds up over resumes."""
        spent = self.facts.get("seconds", {})
        self.update(seconds=spent | {phase: round(spent.get(phase, 0) + time.perf_counter() - since, 3)})

    @contextlib.contextmanager
    def recording_outcome(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            failure = {"status": "failed", "error": self.secrets.scrub(str(error))}
            try:
                self.update(
                    **{"status": "interrupted"} if isinstance(error, KeyboardInterrupt) else failure, ended=now()
                )
            except OSError as another:  # it must not hide the first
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

    def _locate(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / "checkpoints")
        self.logs = Logs(path, self.secrets)

    def _earlier(self) -> Earlier:
        try:
            return Earlier(read_yaml(self.path / "config.yaml")["rewards"], self.facts.get("secret_variables"))
        except (InputError, OSError, KeyError, TypeError):  # a resume reports it, if the run has anything to lose
            return Earlier()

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
    try:
        facts = json.loads(path.read_bytes())
        if (version := facts["format_version"]) <= FORMAT_VERSION:
            return facts
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not grpo's ({error!r}). Restore it, or start a new run.") from error
    raise InputError(f"{path.parent} has format version {version}, and this grpo reads {FORMAT_VERSION}. Upgrade it.")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
