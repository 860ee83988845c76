"""The intervals, against a simulation whose truth is known."""

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_rel

from grpo.intervals import mean_rate, paired

pytestmark = pytest.mark.quick
TRIALS = 3000


def chances(generator, mean, alike, prompts):
    """Each prompt's own chance of a pass. With a small `alike`, most prompts are either solved or hopeless."""
    return generator.beta(mean * alike, (1 - mean) * alike, (TRIALS, prompts))


@pytest.mark.parametrize(("prompts", "samples"), [(100, 1), (100, 8), (250, 4)])
@pytest.mark.parametrize(("mean", "alike"), [(0.15, 0.3), (0.45, 2), (0.8, 100)])
def test_both_cover_the_truth_93_to_97_times_in_100(prompts, samples, mean, alike):
    generator = np.random.default_rng(0)
    before = chances(generator, mean, alike, prompts)
    first, second = (generator.binomial(samples, p) / samples for p in (before, before + 0.1 * (1 - before)))
    scores, gains = map(mean_rate, first.tolist()), map(paired, first.tolist(), second.tolist())
    assert 0.93 <= np.mean([each.low <= mean <= each.high for each in scores]) <= 0.97
    assert 0.93 <= np.mean([each.low <= 0.1 * (1 - mean) <= each.high for each in gains]) <= 0.97


@pytest.mark.parametrize("passed", [0, 1, 17, 40])
def test_with_one_sample_a_prompt_it_is_wilsons(passed):
    found, theirs = (
        mean_rate([1.0] * passed + [0.0] * (40 - passed)),
        binomtest(passed, 40).proportion_ci(0.95, "wilson"),
    )
    assert (found.low, found.high) == pytest.approx(tuple(theirs))
    assert found.high - found.low > 0.08


def test_one_pass_among_many_samples_does_not_lower_the_upper_end():
    assert mean_rate([1 / 16] + [0.0] * 99).high > 0.9 * mean_rate([0.0] * 100).high


@pytest.mark.parametrize(("before", "after"), [(0.0, 0.0), (1.0, 1.0), (0.0, 1.0), (1.0, 0.0)])
def test_a_difference_has_a_width_when_all_prompts_agree(before, after):
    found = paired([before] * 100, [after] * 100)
    assert found.low <= found.mean == after - before <= found.high
    assert found.high - found.low > 0.03


def test_where_many_prompts_differ_it_is_the_paired_t_interval():
    before, after = np.random.default_rng(0).integers(5, size=(2, 200)) / 4
    found = paired([*before, None, 1.0], [*after, 0.0, None])
    assert (found.low, found.high, found.prompts) == pytest.approx(
        (*ttest_rel(after, before).confidence_interval(), 200)
    )
