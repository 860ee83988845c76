import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from grpo.experiments.report.statistics import estimate, paired

pytestmark = pytest.mark.quick
TRIALS = 4000
TOLERANCE = 4 * (0.95 * 0.05 / TRIALS) ** 0.5  # four standard errors


@given(st.integers(0, 10**6), st.integers(2, 40))
def test_intervals_and_verdicts_are_scipys(seed, n):
    ours, theirs = np.random.default_rng(seed).normal([[0.6], [0.0]], 1, (2, n))
    found, expected = estimate(ours.tolist()), stats.ttest_1samp(ours, 0).confidence_interval()
    assert (found.mean, found.low, found.high) == pytest.approx((ours.mean(), *expected))
    gap, test = paired(dict(enumerate(ours.tolist())), dict(enumerate(theirs.tolist()))), stats.ttest_rel(ours, theirs)
    assert (gap.low, gap.high) == pytest.approx(test.confidence_interval())
    verdict = "within noise" if test.pvalue >= 0.05 else "higher" if test.statistic > 0 else "lower"
    assert gap.verdict == (verdict if n > 2 else "too few seeds to tell")


def test_an_interval_by_hand():
    found = estimate([1.0, 2.0, 3.0])  # 4.303 is the table's t for 2 degrees of freedom
    assert (found.low, found.high) == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)


@pytest.mark.parametrize("n", [2, 3, 5, 10])
@pytest.mark.parametrize("kind", ["normal", "pass rate"])
def test_intervals_cover_the_truth_95_times_in_100(n, kind):
    rng = np.random.default_rng(n)
    draws = rng.normal(0.7, 0.05, (TRIALS, n)) if kind == "normal" else rng.binomial(2460, 0.7, (TRIALS, n)) / 2460
    covered = np.mean([found.low <= 0.7 <= found.high for found in map(estimate, draws.tolist())])
    assert covered == pytest.approx(0.95, abs=TOLERANCE)


@pytest.mark.parametrize("effect", [0.0, 0.1])
def test_pairing_removes_what_a_seed_does_to_both_arms(effect):
    rng = np.random.default_rng(0)
    luck = rng.normal(0, 1, (TRIALS, 3))
    ours, theirs = (luck + shift + rng.normal(0, 0.01, luck.shape) for shift in (effect, 0))
    gaps = [paired(dict(enumerate(a)), dict(enumerate(b))) for a, b in zip(ours.tolist(), theirs.tolist(), strict=True)]
    assert np.mean([gap.low <= effect <= gap.high for gap in gaps]) == pytest.approx(0.95, abs=TOLERANCE)
    called = np.mean([gap.verdict != "within noise" for gap in gaps])
    assert called > 0.95 if effect else called == pytest.approx(0.05, abs=TOLERANCE)


def test_pairs_go_by_seed_and_not_by_order():
    gap = paired({7: 1.0, 1: 5.0, 2: 9.0}, {1: 4.0, 3: 0.0, 7: 0.5})
    assert (gap.n, gap.mean) == (2, 0.75)
    assert paired({0: 1.0}, {1: 1.0}) is None


def test_what_cannot_be_told_is_not_claimed():
    assert estimate([3.0]).low is None
    assert paired({0: 9.0}, {0: 1.0}).verdict == "too few seeds to tell"
    assert paired({0: 0.3, 1: 0.4, 2: 0.5}, {0: 0.2, 1: 0.3, 2: 0.4}).verdict == "too few seeds to tell"
    assert paired({0: 0.3, 1: 0.4}, {0: 0.3, 1: 0.4}).verdict == "identical"
