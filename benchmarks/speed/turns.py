"""Comparing two runs on a machine whose speed changes from second to second: they take turns of a tenth of a second."""

import math
import time
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from benchmarks.speed.watch import Run, Watched, rows_of

TURN_SECONDS = 0.1
Step = dict[str, Any]  # a row of metrics.jsonl


def in_turns(first: Watched, second: Watched, steps: int) -> tuple[Run, Run, list[Step], list[Step]]:
    """Both must have stopped themselves. It ends them after `steps` further steps of the second.

    Returns the runs, and the steps in pairs: each of the second's, and the mean of the first's during the same time.
    A step's seconds are those in which its own run had the machine.
    """
    sides, own = (first, second), [0.0, 0.0]
    ends: list[list[float]] = [[time.perf_counter()], [time.perf_counter()]]  # when each step had ended
    while len(ends[1]) <= steps or ends[0][-1] < ends[1][steps]:
        for number, side in enumerate(sides):
            own[number] += side.take_turn(TURN_SECONDS)
            ends[number] += [time.perf_counter()] * (len(rows_of(side.metrics)) - len(ends[number]))
    seconds = time.perf_counter() - ends[0][0]
    runs = first.end(), second.end()
    ours, theirs = (
        [
            {key: value * (had / seconds) ** key.startswith("time/") for key, value in row.items() if value}
            for row in rows
        ]
        for rows, had in ((run.steps[1 : len(logged)], had) for run, logged, had in zip(runs, ends, own, strict=True))
    )

    def during(start: float, end: float) -> Step:
        """Each step counts by the part of it that lies in that time."""
        parts = [max(0, min(end, b) - max(start, a)) / (b - a) for a, b in zip(ends[0], ends[0][1:], strict=False)]
        return {key: fmean([row.get(key, 0) for row in ours], parts) for key in ours[0]}

    return *runs, [during(*ends[1][number : number + 2]) for number in range(steps)], theirs[:steps]


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> str:
    """The geometric mean of the pairs' ratios, with its 95% interval by Student's t."""
    logs = [math.log(top / bottom) for top, bottom in zip(tops, bottoms, strict=True)]
    mean, count = fmean(logs), len(logs)
    if count == 1:
        return f"{math.exp(mean):.3f} (one pair)"
    margin = stdtrit(count - 1, 0.975) * stdev(logs) / math.sqrt(count)
    return f"{math.exp(mean):.3f} ({math.exp(mean - margin):.3f} to {math.exp(mean + margin):.3f})"
