"""Inner products of expected gradients, and their ratios, from the sketches of N independent batches.

A noisy gradient's squared norm is too large by its variance. The inner product of two different batches' gradients has
no such excess, so its mean over all pairs is unbiased (a U-statistic). Its error is the jackknife's, plus the sketch's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from grpo.intervals import LEVEL

Array = NDArray[np.float64]


class Bounds(NamedTuple):
    """An estimate and its 95% interval. The estimate is NaN where there is none, and a bound may be infinite."""

    value: float
    low: float
    high: float

    def root(self) -> "Bounds":
        """For a square, whose estimate may have come out below zero."""
        return Bounds(*np.sqrt(np.maximum(self, 0)).tolist())


@dataclass(frozen=True)
class Product:
    """An estimate of ⟨E x, E y⟩."""

    value: float
    errors: Array  # [N] whose inner product with another estimate's is the jackknife's covariance of the two
    sketch_variance: float

    @property
    def variance(self) -> float:
        return float(self.errors @ self.errors) + self.sketch_variance

    @property
    def quantile(self) -> float:
        return float(stdtrit(len(self.errors) - 1, LEVEL))

    @property
    def margin(self) -> float:
        return self.quantile * math.sqrt(self.variance)

    @property
    def is_clear(self) -> bool:
        """Whether its interval lies above zero."""
        return self.value > self.margin


def product(x: Array, y: Array) -> Product:
    """Takes two [N, size] tables of sketches, whose row n is of batch n."""
    count, size = x.shape
    pairs = (1 - np.eye(count)) / (count * (count - 1))
    by_batch = (pairs * (x @ y.T + y @ x.T) / 2).sum(1)
    value = float(by_batch.sum())
    without = (value - 2 * by_batch) * count / (count - 2)  # the estimate with each batch left out
    # The estimate is linear in M = Σ pairs[a, b]·x[a] y[b]ᵀ, so the sketch adds a variance of at most 2 |M|² / size.
    squares = float(((pairs @ (x @ x.T)) * ((y @ y.T) @ pairs)).sum())
    return Product(value, (without - value) * math.sqrt((count - 1) / count), 2 * max(squares, 0) / size)


def ratio(top: Product, square: Product) -> Bounds:
    """Fieller's interval: every θ for which top − θ·square is within noise of zero. `square` is a squared norm.

    Unlike an interval from the ratio's own spread, it has no end where the norm cannot be told from zero.
    """
    value = top.value / square.value if square.value > 0 else math.nan
    if not square.is_clear:
        return Bounds(value, -math.inf, math.inf)
    t2 = square.quantile**2
    a = square.value**2 - t2 * square.variance
    b = top.value * square.value - t2 * float(top.errors @ square.errors)
    c = top.value**2 - t2 * top.variance
    reach = math.sqrt(max(b**2 - a * c, 0))
    return Bounds(value, (b - reach) / a, (b + reach) / a)


def angle(x: Array, y: Array) -> Bounds:
    """In degrees, between E x and E y. The cosine's error is taken to first order, which needs both norms clear."""
    xy, xx, yy = product(x, y), product(x, x), product(y, y)
    norms = math.sqrt(xx.value * yy.value) if min(xx.value, yy.value) > 0 else math.nan
    cosine = xy.value / norms
    if xx.is_clear and yy.is_clear:
        slopes = [(xy, 1 / norms), (xx, -cosine / (2 * xx.value)), (yy, -cosine / (2 * yy.value))]
        errors = np.sum([slope * each.errors for each, slope in slopes], axis=0)
        margin = Product(cosine, errors, sum(slope**2 * each.sketch_variance for each, slope in slopes)).margin
        ends = cosine + margin, cosine - margin
    else:  # the inner product's sign may still be clear
        ends = 0.0 if xy.value < -xy.margin else 1.0, 0.0 if xy.is_clear else -1.0
    return Bounds(*np.degrees(np.arccos(np.clip([cosine, *ends], -1, 1))).tolist())


def deviation(x: Array) -> float:
    """The root of one batch's expected squared distance from E x."""
    return math.sqrt(x.var(0, ddof=1).sum())


def mean(values: Array) -> Bounds:
    """Student's interval, for one number from each batch."""
    centre, margin = values.mean(), stdtrit(len(values) - 1, LEVEL) * values.std(ddof=1) / math.sqrt(len(values))
    return Bounds(float(centre), float(centre - margin), float(centre + margin))
