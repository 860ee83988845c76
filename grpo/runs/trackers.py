"""Starting and stopping the processes that copy a run's metrics to TensorBoard and to Weights & Biases."""

import contextlib
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from grpo.config.schema import LoggingSettings
from grpo.errors import logger

CLOSING_SECONDS = 60
CLOSING_SECONDS_AFTER_ERROR = 3  # after a failure or a signal
SCRIPT = str(Path(__file__).with_name("tracker_process.py"))


# The libraries' own background threads are not enough to keep a tracker from holding up the run. TensorBoard's writer
# blocks its caller once its queue is full, `wandb.init` and `finish` block on the network, and a thread that hangs
# cannot be killed. So each tracker gets a process, which reads the run's files and which the run never calls.
class Trackers:
    """A context manager. A tracker that is missing, fails or hangs costs a note, and never stops the run."""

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
                    # It ends when its stdin closes, even if this process is killed. Ctrl-C does not reach its session.
                    self.processes[name] = subprocess.Popen(
                        [sys.executable, "-P", SCRIPT, name, str(self.folder), str(CLOSING_SECONDS)],
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
            except OSError as error:
                self._give_up(name, f"could not be started ({error})")
        return self

    def check(self) -> None:
        """Reports any tracker that has died."""
        for name, process in list(self.processes.items()):
            if process.poll() is not None:
                self._close(name, 0)

    def __exit__(self, failure: object, *_: object) -> None:
        for name in list(self.processes):
            self._close(name, CLOSING_SECONDS_AFTER_ERROR if failure else CLOSING_SECONDS)

    def _close(self, name: str, seconds: float) -> None:
        process = self.processes.pop(name)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=seconds)
            if (status := process.poll()) != 0:
                problem = "did not finish in time" if status is None else "failed"
                self._give_up(name, f"{problem}: see {self._log(name)}")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # W&B has a process of its own
            process.wait()

    def _log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def _give_up(self, name: str, why: str) -> None:
        logger.warning(f"logging.{name}: {name} {why}. The run is not affected, and its folder has every metric.")
