"""95% intervals over prompts. The samples of one prompt are not independent, so each prompt counts as one value.

Where few prompts differ from the rest, their spread says little of the prompts that were not drawn. So both intervals
add some spread, weighted by the chance that such prompts would have gone unseen. It fades as more of them differ.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

LEVEL = 0.975
Z = NormalDist().inv_cdf(LEVEL)


class Interval(NamedTuple):
    mean: float
    low: float
    high: float
    prompts: int

    def as_difference(self) -> dict[str, float]:
        return {"difference": self.mean, "low": self.low, "high": self.high, "prompts": self.prompts}

    def in_points(self) -> str:
        """For a difference of two pass rates."""
        verdict = "beyond noise" if self.low > 0 or self.high < 0 else "within noise"
        bounds = f"{100 * self.low:+.1f} to {100 * self.high:+.1f}"
        return f"{100 * self.mean:+.1f} points (95% interval {bounds}), which is {verdict}"


def mean_rate(rates: Sequence[float]) -> Interval:
    """Wilson's interval for the mean of the prompts' pass rates, at the effective number of samples.

    With one sample for each prompt it is Wilson's own. With more, the number is raised by as much as the rates spread
    less than those of prompts that always or never pass (Kish's design effect).
    """
    count, mean = len(rates), fmean(rates)
    most, found = count * mean * (1 - mean), sum((rate - mean) ** 2 for rate in rates)
    unseen = math.exp(-most)
    effective = count * (most + unseen) / (found + unseen) if found + unseen else math.inf
    z = _student(count) if any(0 < rate < 1 for rate in rates) else Z
    pull = z**2 / effective
    centre, margin = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    low, high = (centre - margin) / (1 + pull), (centre + margin) / (1 + pull)
    return Interval(mean, min(max(low, 0.0), mean), max(min(high, 1.0), mean), count)


def paired(before: Sequence[float | None], after: Sequence[float | None]) -> Interval | None:
    """Student's interval for the mean of `after` minus `before`, over the prompts that have both rates."""
    gaps = [b - a for a, b in zip(before, after, strict=True) if a is not None and b is not None]
    if not gaps:
        return None
    count, mean = len(gaps), fmean(gaps)
    unseen = Z**2 * math.exp(-sum(abs(gap - mean) for gap in gaps))
    squares = sum((gap - mean) ** 2 for gap in gaps) + unseen
    margin = _student(count) * math.sqrt(squares / (count * max(count - 1, 1)))
    return Interval(mean, max(mean - margin, -1.0), min(mean + margin, 1.0), count)


def _student(count: int) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(max(count - 1, 1), LEVEL))
