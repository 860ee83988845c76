"""Means and paired differences. The unit is the seed: the steps and samples of one run are not independent."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

CONFIDENCE = 0.95
ENOUGH_SEEDS = 3  # two give an interval, but it rests on a single difference


@dataclass(frozen=True)
class Estimate:
    """With Student's interval, which needs two values."""

    n: int
    mean: float
    low: float | None
    high: float | None

    @property
    def margin(self) -> float:
        """Half the width of the interval, and 0 without one."""
        return 0.0 if self.high is None else self.high - self.mean


@dataclass(frozen=True)
class Difference(Estimate):
    verdict: str


@functools.cache
def _quantile(n: int) -> float:
    return float(stdtrit(n - 1, (1 + CONFIDENCE) / 2))


def estimate(values: Sequence[float]) -> Estimate:
    n, mean = len(values), fmean(values)
    if n == 1:
        return Estimate(1, mean, None, None)
    margin = _quantile(n) * stdev(values) / math.sqrt(n)
    return Estimate(n, mean, mean - margin, mean + margin)


def paired(ours: Mapping[int, float], baseline: Mapping[int, float]) -> Difference | None:
    """Ours minus the baseline's, over the seeds that both have."""
    gaps = [ours[seed] - baseline[seed] for seed in sorted(ours.keys() & baseline.keys())]
    if not gaps:
        return None
    found = estimate(gaps)
    if not any(gaps):
        verdict = "identical"
    elif found.n < ENOUGH_SEEDS or found.low is None or found.high is None or math.isclose(min(gaps), max(gaps)):
        # A count, such as passes, can differ by the same in a few seeds by chance. That shows nothing of its spread.
        verdict = "too few seeds to tell" if found.n < 2 * ENOUGH_SEEDS else "higher" if found.mean > 0 else "lower"
    else:
        verdict = "higher" if found.low > 0 else "lower" if found.high < 0 else "within noise"
    return Difference(found.n, found.mean, found.low, found.high, verdict)
