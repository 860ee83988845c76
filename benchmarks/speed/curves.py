"""When runs reached an accuracy. Single evaluations are too noisy to tell, so a smooth curve is fitted to them all."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import least_squares

from benchmarks.speed.watch import rows_of


class Curve(NamedTuple):
    scores: dict[int, float]  # by step
    seconds: list[float]  # the start-up and then each step, without evaluations and saves

    @classmethod
    def read(cls, run: Path) -> Self:
        start_up = json.loads((run / "run.json").read_bytes())["seconds"]["start"]
        scores = {row["step"]: row["pass@1"] for row in rows_of(run / "eval.jsonl")}
        return cls(scores, [start_up, *(row["time/step"] for row in rows_of(run / "metrics.jsonl"))])


def steps_to(accuracy: float, steps: list[int], scores: list[float]) -> float:
    """The curve starts at the first score, and approaches a limit exponentially. It may never get there."""
    gains, wanted = np.subtract(scores, scores[0]), accuracy - scores[0]
    start, bounds = [0.1, 2 / steps[-1]], ([0, 0], [1, np.inf])
    limit, rate = least_squares(lambda p: -p[0] * np.expm1(-p[1] * np.array(steps)) - gains, start, bounds=bounds).x
    return max(-math.log1p(-wanted / limit) / rate, 0) if wanted < limit else math.inf


def arrival(curves: Sequence[Curve], accuracy: float) -> tuple[float, float]:
    """The step and the seconds at which the mean of these curves gets there. Past their end, the time is infinite."""
    scores = np.mean([list(curve.scores.values()) for curve in curves], 0)
    step = steps_to(accuracy, list(curves[0].scores), scores.tolist())
    seconds = np.mean([curve.seconds for curve in curves], 0).cumsum()
    return step, float(np.interp(step, range(len(seconds)), seconds, right=math.inf))
