"""Running a trainer as a command, and measuring it from outside. Linux only."""

import contextlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import psutil

POLL_SECONDS, READING_SECONDS, GIB = 0.1, 10, 2**30


@dataclass(frozen=True)
class Goal:
    """A run is ended once its eval.jsonl shows this accuracy, or after these seconds."""

    accuracy: float = math.inf
    seconds: float = math.inf

    def is_reached(self, folder: Path) -> bool:
        return any(row["pass@1"] >= self.accuracy for row in rows_of(folder / "eval.jsonl"))


NO_GOAL = Goal()


@dataclass(frozen=True)
class Run:
    folder: Path
    steps: list[dict[str, Any]]
    start_up: float  # from the command to the start of the first step
    seconds: float  # to the command's end, or to its goal
    peak: float  # GiB: the processes' proportional set sizes, in which shared pages count once
    peaks: Mapping[int, float]  # by process id

    def peak_of(self, actor: str) -> float:
        logs = "".join(log.read_text() for log in (self.folder / "logs").glob(f"{actor}*.log"))
        return max(self.peaks[int(pid)] for pid in re.findall(r"Process (\d+) has started", logs))


def later_mean(runs: Sequence[Run], metric: str) -> float:
    """Without each run's first step."""
    return fmean(row.get(metric, 0.0) for run in runs for row in run.steps[1:])


class Memory:
    """The peaks of a process and its descendants.

    Their share of shared pages is read seldom: that walks every page, and would slow the run.
    """

    def __init__(self, root: psutil.Process) -> None:
        self.root, self.peak, self.peaks = root, 0, Counter[int]()
        self._shared: dict[psutil.Process, int] = {}
        self._next_reading = 0.0

    def read(self) -> None:
        if is_due := time.monotonic() > self._next_reading:
            self._next_reading = time.monotonic() + READING_SECONDS
            with contextlib.suppress(psutil.NoSuchProcess):
                self._shared = dict.fromkeys([self.root, *self.root.children(recursive=True)], 0)
        sizes = Counter[int]()
        for process in self._shared:
            with contextlib.suppress(psutil.NoSuchProcess):
                size = process.memory_full_info() if is_due else process.memory_info()
                if is_due:
                    self._shared[process] = size.pss - (size.rss - size.shared)
                sizes[process.pid] = size.rss - size.shared + self._shared[process]
        self.peak, self.peaks = max(self.peak, sizes.total()), self.peaks | sizes


@contextlib.contextmanager
def gpu_readings() -> Iterator[list[float]]:
    """After the block, the list has the GiB in use on the visible GPU, every 50 ms. It is empty without one."""
    readings: list[float] = []
    gpu = os.environ["CUDA_VISIBLE_DEVICES"]
    if not (gpu and shutil.which("nvidia-smi")):
        yield readings
        return
    query = ["nvidia-smi", "-i", gpu, "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "50"]
    with tempfile.TemporaryFile("w+") as file:
        with subprocess.Popen(query, stdout=file) as process:
            try:
                yield readings
            finally:
                process.terminate()
        file.seek(0)
        readings += [int(line) / 1024 for line in file if line.strip().isdecimal()]


def rows_of(path: Path) -> list[dict[str, Any]]:
    """Without a last line that is still being written."""
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


class Watched:
    """A trainer's command, which must write `folder`/metrics.jsonl."""

    def __init__(self, command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> None:
        self.command, self.folder, self.log = command, folder, folder.with_suffix(".log")
        self.start, self.first_logged, self.stopped = time.perf_counter(), 0.0, list[psutil.Process]()
        with self.log.open("w") as output:
            self.driver = psutil.Popen(command, stdout=output, stderr=output, env={**os.environ, **environment})
        self.memory, self.metrics = Memory(self.driver), folder / "metrics.jsonl"

    def until_it_stops(self) -> Self:
        """Waits until it has stopped itself. Then all its processes are stopped, or idle ones would slow others."""
        while self.driver.status() != psutil.STATUS_STOPPED:
            time.sleep(POLL_SECONDS)
            if self.driver.poll() is not None:
                self._fail()
        self.stopped = [*self.driver.children(recursive=True), self.driver]
        self._signal(signal.SIGSTOP)
        return self

    def take_turn(self, seconds: float) -> float:
        """Returns how long it really ran."""
        start = time.perf_counter()
        self._signal(signal.SIGCONT)
        time.sleep(seconds)
        self._signal(signal.SIGSTOP)
        if self.driver.poll() is not None:
            self._fail()
        return time.perf_counter() - start

    def run(self, goal: Goal = NO_GOAL) -> Run:
        """Until its end or its goal, with readings of its memory."""
        is_over = False
        while self.driver.poll() is None and not is_over:
            time.sleep(POLL_SECONDS)
            self.memory.read()
            if not self.first_logged and self.metrics.exists():
                self.first_logged = time.perf_counter() - self.start
            is_over = goal.is_reached(self.folder) or time.perf_counter() - self.start > goal.seconds
        if self.driver.returncode and not is_over:
            self._fail()
        return self.end()

    def end(self) -> Run:
        seconds, steps = time.perf_counter() - self.start, rows_of(self.metrics)
        with contextlib.suppress(psutil.NoSuchProcess):
            self.driver.terminate()
        self._signal(signal.SIGCONT)
        self.driver.wait()
        start_up = self.first_logged - steps[0]["time/step"] if self.first_logged else seconds
        peaks = {pid: size / GIB for pid, size in self.memory.peaks.items()}
        return Run(self.folder, steps, start_up, seconds, self.memory.peak / GIB, peaks)

    def _signal(self, number: int) -> None:
        for process in self.stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _fail(self) -> None:
        sys.exit(
            f"{' '.join(self.command)} ended with status {self.driver.returncode}:\n{self.log.read_text()[-4000:]}"
        )


def train(arguments: Sequence[str], folder: Path, takes_turns: bool = False, checkout: Path | None = None) -> Watched:
    program = [str(Path(__file__).with_name("our_run.py"))] if takes_turns else ["-m", "grpo", "train"]
    command = [sys.executable, "-P", *program, *arguments, f"output_dir={folder}"]
    return Watched(command, folder, {"PYTHONPATH": str(checkout.resolve())} if checkout else {})
