"""An ablation's folder, and ablation.json, which lists its runs."""

import contextlib
import json
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from grpo.errors import InputError
from grpo.experiments.ablation.runs import PlannedRun
from grpo.experiments.report.study import MANIFEST
from grpo.runs.checkpoints import FORMAT_VERSION, Checkpoints
from grpo.runs.files import (
    check_writable,
    is_empty,
    new_folder,
    remove_folder,
    remove_partial_files,
    take_lock,
    write_text,
)
from grpo.runs.folder import read_facts

logger = logging.getLogger(__name__)


class AblationFolder:
    """A context manager. Nothing is created before `begin`."""

    def __init__(self, name: str, path: Path | None, resume: bool) -> None:
        if resume and not path:
            raise InputError("--resume needs an output_dir, to know which ablation to go on with. Set one.")
        self.name, self.is_named, self.resume = name, bool(path), resume
        self.path = path or Path("runs", f"{name}-DATE").absolute()
        self.exists = self.is_named and (self.path / MANIFEST).exists()
        self._entries: dict[str, dict[str, Any]] = {}
        self._lock: contextlib.ExitStack | None = None
        self._writing = threading.Lock()

    def __enter__(self) -> Self:
        if self.exists and not self.resume:
            raise InputError(
                f"output_dir: {self.path} holds an ablation, which is never overwritten. Choose another, or add "
                "--resume to run what it lacks."
            )
        if self.is_named and not self.exists and self.path.exists() and not is_empty(self.path):
            raise InputError(f"output_dir: {self.path} is in use, and holds no ablation. Choose another.")
        check_writable(self.path)
        if self.exists:
            self._lock = take_lock(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.close()

    def begin(self, runs: Sequence[PlannedRun], lengths: Sequence[int]) -> None:
        """Creates or takes over the folder, and lists the runs in it. `lengths` has each run's number of steps."""
        if self.exists:
            earlier = {entry["path"] for entry in read_facts(self.path / MANIFEST)["runs"]}
            unlisted = sorted(earlier - {run.path for run in runs})
            if dropped := [path for path in unlisted if (self.path / path).exists()]:
                logger.warning(f"no longer in the spec, so left on disk and out of the report: {', '.join(dropped)}.")
        else:
            self.path = self.path if self.is_named else new_folder(self.path.parent, f"{self.name}-")
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = take_lock(self.path)
            if (self.path / MANIFEST).exists():
                raise InputError(f"output_dir: another ablation has just taken {self.path}. Choose another.")
        remove_partial_files(self.path)
        for run, steps in zip(runs, lengths, strict=True):
            entry = {"arm": run.arm, "grid": run.point, "baseline": run.baseline, "seed": run.seed, "path": run.path}
            self._entries[run.path] = entry | {"steps": steps, "error": None}
        self._write()

    def record_failure(self, run: PlannedRun, error: str) -> None:
        """The error goes into ablation.json, because a run can fail before it has a folder of its own."""
        self._entries[run.path]["error"] = error
        self._write()

    def drop_checkpoints(self, run: PlannedRun) -> None:
        checkpoints = Checkpoints(self.path / run.path / "checkpoints")
        for step in checkpoints.steps():
            remove_folder(checkpoints.path(step))
        remove_partial_files(checkpoints.folder)

    def _write(self) -> None:
        with self._writing:
            content = {"format_version": FORMAT_VERSION, "name": self.name, "runs": list(self._entries.values())}
            write_text(self.path / MANIFEST, json.dumps(content, indent=2, default=str) + "\n")
