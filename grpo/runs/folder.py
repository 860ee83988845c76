"""A run's folder, held by one run at a time. docs/runs.md describes the format."""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import IO, Any, Self

from grpo.config.schema import Config
from grpo.config.yaml_text import dump_yaml
from grpo.errors import InputError
from grpo.runs.checkpoints import FORMAT_VERSION, Checkpoints
from grpo.runs.durable import LEFTOVERS, remove_leftovers, write_text
from grpo.runs.logs import Logs
from grpo.runs.secrets import environment_secrets, hide_secrets, scrub

LOCK = ".lock"


class RunFolder:
    """A context manager. Nothing is created before `begin`, so a run that is refused leaves no trace."""

    def __init__(self, config: Config, resume: bool, notify: Callable[[str], None]) -> None:
        if resume and not config.output_dir:
            raise InputError("--resume needs an output_dir, to know which run to go on with. Set one.")
        self.resume, self.notify, self.is_named = resume, notify, bool(config.output_dir)
        self.settings, secrets = hide_secrets(config.model_dump(exclude={"output_dir"}))
        self.hides_secrets = bool(secrets)
        self._secrets = [*secrets, *environment_secrets(config.model_dump()["rewards"])]
        self._lock: IO[str] | None = None
        self.facts: dict[str, Any] = {}  # run.json, if there is one
        self._locate(Path(config.output_dir or "runs").absolute())

    def __enter__(self) -> Self:
        if self.is_named and self.path.exists():
            self._check_content()
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise InputError(f"output_dir: cannot write in {nearest}: {error.strerror}. Choose another.") from error
        if self.is_named and (self.path / "run.json").exists():
            self._take_lock()
            self.facts = _read_facts(self.path / "run.json")
            for folder in (self.path, self.checkpoints.folder):  # now, as they may be what fills the disk
                remove_leftovers(folder)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.close()

    def begin(self, step: int, facts: dict[str, Any]) -> None:
        """Makes the folder that of a run which has done `step` steps."""
        if not self.is_named:
            self._locate(_new_folder(self.path))
        if not self._lock:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            if (self.path / "run.json").exists():
                raise InputError(f"output_dir: another run has just taken {self.path}. Choose another.")
        kept = {key: value for key, value in self.facts.items() if key not in ("ended", "error")}
        self.facts = {"format_version": FORMAT_VERSION, "started": now()} | kept
        self.update(**facts, status="running")  # first: by this file a folder is known for a run's
        write_text(self.path / "config.yaml", dump_yaml(self.settings))
        for name in ("logs", "samples", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)
        self.checkpoints.set_aside_after(step)
        self.logs.drop_after(step or -1)

    def update(self, **facts: Any) -> None:
        self.facts |= facts
        write_text(self.path / "run.json", json.dumps(self.facts, indent=2) + "\n")

    @contextlib.contextmanager
    def recording_outcome(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            failure = {"status": "failed", "error": scrub(str(error), self._secrets)}
            try:
                self.update(
                    **{"status": "interrupted"} if isinstance(error, KeyboardInterrupt) else failure, ended=now()
                )
            except OSError as another:  # it must not hide the first
                self.notify(f"run.json could not be updated: {another.strerror}.")
            raise
        self.update(status="finished", ended=now())

    def _locate(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / "checkpoints")
        self.logs = Logs(path, lambda text: scrub(text, self._secrets))

    def _check_content(self) -> None:
        if (self.path / "run.json").exists():
            if not self.resume:
                raise InputError(
                    f"output_dir: {self.path} is in use, and a run is never overwritten. Choose another, or add "
                    "--resume to go on with that run."
                )
        elif not self.path.is_dir() or any(p.name != LOCK and not p.match(LEFTOVERS) for p in self.path.iterdir()):
            raise InputError(
                f"output_dir: {self.path} is in use, holds no run, and is never overwritten. Choose another."
            )

    def _take_lock(self) -> None:
        """The kernel releases it when this process ends, however it ends."""
        lock = (self.path / LOCK).open("a")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise InputError(
                f"output_dir: another run is writing to {self.path}. Stop it, or choose another."
            ) from None
        except OSError as error:
            self.notify(f"{self.path} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
        self._lock = lock


def _read_facts(path: Path) -> dict[str, Any]:
    try:
        facts = json.loads(path.read_bytes())
        if (version := facts["format_version"]) <= FORMAT_VERSION:
            return facts
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not grpo's ({error!r}). Restore it, or start a new run.") from error
    raise InputError(f"{path.parent} has format version {version}, and this grpo reads {FORMAT_VERSION}. Upgrade it.")


def _new_folder(parent: Path) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count():
        path = Path(os.path.abspath(parent), f"{stem}-{attempt}" if attempt else stem)
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
