"""Comparing two things on a machine whose speed drifts: they take short turns, and each pair of turns gives a ratio."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, TypeVar

from scipy.special import stdtrit

T = TypeVar("T")


def in_turns(first: Callable[[], T], second: Callable[[], T], pairs: int) -> tuple[list[T], list[T]]:
    """In the order A B, B A, A B and so on, so that a steady drift cancels."""
    results: tuple[list[T], list[T]] = [], []
    for number in range(pairs):
        for side in (0, 1)[:: (-1) ** number]:
            results[side].append((first, second)[side]())
    return results


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> str:
    """The geometric mean of the pairs' ratios, with its 95% interval by Student's t."""
    logs = [math.log(top / bottom) for top, bottom in zip(tops, bottoms, strict=True)]
    mean, count = fmean(logs), len(logs)
    if count == 1:
        return f"{math.exp(mean):.3f} (one pair)"
    margin = stdtrit(count - 1, 0.975) * stdev(logs) / math.sqrt(count)
    return f"{math.exp(mean):.3f} ({math.exp(mean - margin):.3f} to {math.exp(mean + margin):.3f})"


@contextlib.contextmanager
def serving(
    module: str, *arguments: object, environment: Mapping[str, str] | None = None
) -> Iterator[Callable[[], Any]]:
    """Runs a module that ends in `serve`, and yields a function that makes it measure once."""
    command = [sys.executable, "-P", "-m", f"benchmarks.speed.{module}", *map(str, arguments)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stderr=errors, env={**os.environ, **(environment or {})}, **pipes) as process,
    ):

        def measure() -> Any:
            assert process.stdin
            assert process.stdout
            print(file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith('{"'):  # vLLM writes its log here too
                    return json.loads(line)
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-4000:]}")

        yield measure


def serve(measure: Callable[[], Mapping[str, float]]) -> None:
    for _ in sys.stdin:
        print(json.dumps(measure()), flush=True)
