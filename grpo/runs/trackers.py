"""Starting and stopping the processes that copy a run's metrics to TensorBoard and to Weights & Biases.

Both libraries can block their caller, and a thread that hangs cannot be killed. So each gets a process, which reads the
run's files, and which the run never calls.
"""

import contextlib
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import psutil

from grpo.config.sections import LoggingSettings
from grpo.errors import logger
from rewards.watchdog import Watchdog, kill_process_tree

CLOSING_SECONDS = 60
CLOSING_SECONDS_AFTER_ERROR = 3  # after a failure or a signal
SCRIPT = str(Path(__file__).with_name("tracker_process.py"))


class Trackers:
    """A context manager. A tracker that is missing, fails or hangs costs a note, and never stops the run."""

    def __init__(self, settings: LoggingSettings, folder: Path) -> None:
        self.wanted, self.folder = [name for name in ("tensorboard", "wandb") if getattr(settings, name)], folder
        self.processes: dict[str, tuple[subprocess.Popen[bytes], Watchdog]] = {}

    def __enter__(self) -> Self:
        for name in self.wanted:
            if not find_spec(name):
                _give_up(name, f"is not installed (pip install {name})")
                continue
            try:
                self._start(name)
            except OSError as error:
                _give_up(name, f"could not be started ({error})")
        return self

    def check(self) -> None:
        """Reports any tracker that has died."""
        for name in [name for name, (process, _) in self.processes.items() if process.poll() is not None]:
            self._close(name, 0)

    def __exit__(self, failure: object, *_: object) -> None:
        for name in list(self.processes):
            self._close(name, CLOSING_SECONDS_AFTER_ERROR if failure else CLOSING_SECONDS)

    def _start(self, name: str) -> None:
        """The process ends when its stdin closes. Ctrl-C does not reach its session."""
        with (self.folder / "logs" / f"{name}.log").open("a") as log:
            command = [sys.executable, "-P", SCRIPT, name, str(self.folder)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        self.processes[name] = process, (watchdog := Watchdog(end_after_a_while))
        watchdog.watch(process.pid)

    def _close(self, name: str, seconds: float) -> None:
        process, watchdog = self.processes.pop(name)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=seconds)
            if (status := process.poll()) != 0:
                problem = "did not finish in time" if status is None else "failed"
                _give_up(name, f"{problem}: see {self.folder / 'logs' / name}.log")
        finally:
            kill_process_tree(process.pid)  # W&B has a process of its own
            process.wait()
            watchdog.close()


def end_after_a_while(pid: str) -> None:
    """After the driver was killed, a tracker may still send what it has."""
    with contextlib.suppress(psutil.Error):
        psutil.Process(int(pid)).wait(CLOSING_SECONDS)
    kill_process_tree(pid)


def _give_up(name: str, why: str) -> None:
    logger.warning(f"logging.{name}: {name} {why}. The run is not affected, and its folder has every metric.")
