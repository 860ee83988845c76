"""Running a trainer as a command, and measuring it from outside. Linux only."""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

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


def watch(command: Sequence[str], folder: Path, environment: Mapping[str, str], goal: Goal = NO_GOAL) -> Run:
    """The command must write `folder`/metrics.jsonl."""
    metrics, log = folder / "metrics.jsonl", folder.with_suffix(".log")
    start, first_logged, is_over = time.perf_counter(), None, False
    with log.open("w") as output:
        driver = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env={**os.environ, **environment})
    memory = Memory(driver)
    while driver.poll() is None and not is_over:
        time.sleep(POLL_SECONDS)
        memory.read()
        if first_logged is None and metrics.exists():
            first_logged = time.perf_counter() - start
        is_over = goal.is_reached(folder) or time.perf_counter() - start > goal.seconds
    seconds, steps = time.perf_counter() - start, rows_of(metrics)
    if is_over:
        with contextlib.suppress(psutil.NoSuchProcess):
            driver.terminate()
        driver.wait()
    elif driver.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-4000:]}")
    start_up = first_logged - steps[0]["time/step"] if first_logged else seconds
    return Run(folder, steps, start_up, seconds, memory.peak / GIB, {p: size / GIB for p, size in memory.peaks.items()})


def train(arguments: Sequence[str], folder: Path, goal: Goal = NO_GOAL) -> Run:
    return watch([sys.executable, "-P", "-m", "grpo", "train", *arguments, f"output_dir={folder}"], folder, {}, goal)
