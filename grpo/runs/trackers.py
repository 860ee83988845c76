"""Each logger runs in a process of its own and reads the run's files, so the run never waits for one."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from grpo.config.schema import LoggingSettings

logger = logging.getLogger(__name__)

CLOSING_SECONDS = 60
HURRIED_SECONDS = 3  # after a failure or a signal
FOLLOWER = str(Path(__file__).with_name("follower.py"))


class Trackers:
    def __init__(self, settings: LoggingSettings, folder: Path) -> None:
        self.wanted = [name for name in ("tensorboard", "wandb") if getattr(settings, name)]
        self.folder = folder
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        for name in self.wanted:
            if not find_spec(name):
                self._give_up(name, f"is not installed (pip install {name})")
                continue
            try:
                with self._log(name).open("a") as log:
                    # It ends when its input does, however this process ends. Ctrl-C does not reach it.
                    self.processes[name] = subprocess.Popen(
                        [sys.executable, "-P", FOLLOWER, name, str(self.folder), str(CLOSING_SECONDS)],
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
            except OSError as error:
                self._give_up(name, f"could not be started ({error})")
        return self

    def check(self) -> None:
        for name, process in list(self.processes.items()):
            if process.poll() is not None:
                self._close(name, 0)

    def __exit__(self, failure: object, *_: object) -> None:
        for name in list(self.processes):
            self._close(name, HURRIED_SECONDS if failure else CLOSING_SECONDS)

    def _close(self, name: str, seconds: float) -> None:
        process = self.processes.pop(name)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=seconds)
            if (status := process.poll()) != 0:
                self._give_up(
                    name, f"{'did not finish in time' if status is None else 'failed'}: see {self._log(name)}"
                )
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # W&B has a process of its own
            process.wait()

    def _log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def _give_up(self, name: str, why: str) -> None:
        logger.warning(f"logging.{name}: {name} {why}. The run is not affected, and its folder has every metric.")
