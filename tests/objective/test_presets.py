"""The presets' advantages by hand, from scores as the trainer has them. test_loss.py has their surrogates."""

import itertools
import math
import random
import statistics
from dataclasses import replace

import pytest

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import Source
from grpo.config.loading import load_config
from grpo.data.layout import TableLayout
from grpo.data.problems import Problem
from grpo.data.prompts import Prompt
from grpo.errors import InputError, PluginError
from grpo.rollout.batches import compute_advantages, for_learner, replace_equal_groups
from grpo.rollout.groups import Group
from grpo.types import TrainingGroup
from rewards.records import Score
from rollout_workers.types import Sample
from tests.support import naive
from tests.support.rollouts import rollout_of

pytestmark = pytest.mark.quick


def of(groups, **settings):
    groups = [group if isinstance(group, TrainingGroup) else TrainingGroup((), group) for group in groups]
    return compute_advantages(AlgorithmSettings(**settings), groups).flatten().tolist()


def near(*values):
    return pytest.approx(values, abs=2e-5)


def scored(weights, *rows, greedy=None, lengths=None):
    """A group whose samples have these values of the rewards in `weights`."""

    def rollout(row, length=1):
        total = sum(weight * value for weight, value in zip(weights.values(), row, strict=True) if value is not None)
        return rollout_of(
            Sample([5] * length, [0] * length, "stop", 0), Score(total, dict(zip(weights, row, strict=True)))
        )

    rollouts = list(map(rollout, rows, lengths or itertools.repeat(1)))
    layout = TableLayout("file", "row", (), Source(path="file"), tuple(weights), None, None)
    return Group(
        Prompt(Problem(layout, 1, "p", None, {}), (1,)), rollouts, weights=weights, greedy=greedy and rollout(greedy)
    )


def of_scored(groups, **settings):
    return of([for_learner(AlgorithmSettings(**settings), group, 10) for group in groups], **settings)


def test_reinforce_plus_plus_divides_centred_rewards_by_their_deviation_in_the_batch():
    """They are ±1/2, ±3/2 and two zeros, whose variance is 5 / 5. The rewards' own deviation is 3.2."""
    found = of([(1, 0, None), (2, 5, None), (7, 7, None)], name="reinforce_plus_plus_baseline")
    assert found == near(0.5, -0.5, 0, -1.5, 1.5, 0, 0, 0, 0)


def test_whitening_leaves_equal_rewards_at_exactly_zero_and_centres_other_advantages():
    assert of([(0.1, 0.2, 0.7), (0.3, 0.3, 0.3)], name="reinforce_plus_plus_baseline")[3:] == [0, 0, 0]
    assert of([(1,), (3,), (5,)], advantage=lambda rewards: rewards, whiten=True) == near(-1, 0, 1)


def test_gdpo_normalises_each_reward_and_then_the_batch():
    """Each reward that differs gives ±1/√2, whatever its range. The sums are ±3/√2 and ±1/√2, of variance 10/3."""
    weights = {"a": 1.0, "b": 2.0, "logged": 0.0}
    groups = [scored(weights, (100, 1, 0), (0, 0, 9)), scored(weights, (100, 0, 0), (0, 1, 9))]
    unit = math.sqrt(3 / 20)
    assert of_scored(groups, name="gdpo") == near(3 * unit, -3 * unit, -unit, unit)


def test_separate_rewards_leave_out_what_is_missing_and_count_the_overlong_penalty():
    groups = [scored({"a": 1.0, "b": 2.0}, (0, 1), (1, None), (2, 0)), scored({"c": -1.0}, (0,), (1,), (2,))]
    assert of_scored(groups, separate_rewards=True) == near(-1 + 2**0.5, 0, 1 - 2**0.5, 1, 0, -1)
    long = scored({"a": 1.0}, (1,), (1,), (1,), lengths=(8, 9, 10))
    assert of_scored([long], separate_rewards=True, overlong={"penalty": 0.5}) == near(0.5, 0, -0.5)


def test_maxrl_divides_by_the_mean():
    found = of([(1, 0, 0, 0), (1, 1, 1, 0), (0, 0, 0, 0), (1, 0, None, None), (-1, -3, None, None)], name="maxrl")
    assert found == near(3, -1, -1, -1, 1 / 3, 1 / 3, 1 / 3, -1, 0, 0, 0, 0, 1, -1, 0, 0, 0.5, -0.5, 0, 0)


def test_maxrl_follows_the_series_of_the_log_of_the_pass_rate():
    """With n samples, the expected gradient is that of −Σ (1 − p)^k / k up to k = n − 1."""
    n, p, expected = 5, 0.3, 0.0
    for rewards in itertools.product([0, 1], repeat=n):
        chance = math.prod(p if reward else 1 - p for reward in rewards)
        expected += chance * sum(a * (r - p) for a, r in zip(of([rewards], name="maxrl"), rewards, strict=True)) / n
    assert expected == pytest.approx(p * (1 - p) * sum((1 - p) ** (k - 1) for k in range(1, n)), rel=1e-4)


def test_pass_at_k_by_hand():
    """Of the 6 pairs, 3 hold the one success. With two successes, 5 do, and a failure is in 2 of those and 1 other."""
    found = of([(0, 1, 0, 0), (1, 0, 0, 1)], name="pass_at_k", pass_k=2)
    assert found == near(-1 / 3, 1, -1 / 3, -1 / 3, 5**-0.5, -(5**-0.5), -(5**-0.5), 5**-0.5)
    assert of([(1, 1, 0, 1), (0, 0, 0, 0), (1, 0, None, None), (None,) * 4], name="pass_at_k", pass_k=2) == [0] * 16


@pytest.mark.parametrize("k", [1, 2, 3, 6])
def test_pass_at_k_is_the_mean_over_the_subsets_for_any_rewards(k):
    rng, settings = random.Random(k), AlgorithmSettings(name="pass_at_k", pass_k=k)
    for _ in range(10):
        group = (0.25, *(rng.choice([None, -1.0, 0.0, 0.25, rng.random()]) for _ in range(6)))
        rewards = [reward for reward in group if reward is not None]
        divisor = statistics.pstdev(naive.best_of_subsets(rewards, k)) + 1e-6
        found = [
            a for a, reward in zip(of([group], name="pass_at_k", pass_k=k), group, strict=True) if reward is not None
        ]
        assert found == near(*(naive.centred(settings, rewards, i, None) / divisor for i in range(len(rewards))))


@pytest.mark.parametrize("size", range(4, 12))
def test_a_pass_at_k_scale_of_zero_divides_nothing_whatever_the_rounding(size):
    """Every subset of three holds a success."""
    found = of([(0.0,) + (0.7,) * (size - 1)], scale="pass-at-k", pass_k=3)
    assert found == near(0.7 / size - 0.7, *[0.7 / size] * (size - 1))


@pytest.mark.parametrize(
    "settings", [{"scale": "batch"}, {"name": "gdpo"}, {"advantage": lambda rewards: 2**0.5 * (rewards - 5.5)}]
)
def test_a_group_that_only_a_teacher_scores_gets_no_advantage_and_changes_no_other(settings):
    rewarded, other = scored({"a": 1.0}, (5,), (6,)), scored({}, (), ())
    problem = replace(other.prompt.problem, layout=replace(other.prompt.problem.layout, is_rewarded=False))
    other = replace(other, prompt=replace(other.prompt, problem=problem))
    assert of_scored([rewarded, other], **settings) == near(-(0.5**0.5), 0.5**0.5, 0, 0)


def test_a_plugin_is_never_offered_a_greedy_reward_that_was_not_drawn():
    with pytest.raises(PluginError, match="KeyError: 'greedy'"):
        of([(1, 0)], name="remax", advantage=lambda **given: given["rewards"] - given["greedy"])


def test_remax_subtracts_the_greedy_samples_reward():
    groups = [scored({"a": 1.0}, (1,), (0,), greedy=(0.25,)), scored({"a": 1.0}, (1,), (1,), greedy=(0,))]
    assert of_scored(groups, name="remax") == near(0.75, -0.25, 1, 1)
    assert of_scored(groups, name="remax", advantage=lambda rewards, greedy: rewards * greedy) == near(0.25, 0, 0, 0)
    assert of([(1, 0.5), (1, None)], name="remax") == near(0.5, -0.5, 1, 0)  # the greedy samples are unscored


@pytest.mark.parametrize(
    ("settings", "kept", "idle"),
    [
        ({"name": "remax"}, scored({"a": 1}, (1,), (1,), greedy=(0,)), scored({"a": 1}, (1,), (1,), greedy=(1,))),
        ({"name": "pass_at_k", "pass_k": 2}, scored({"a": 1}, (1,), (0,), (0,)), scored({"a": 1}, (1,), (1,), (0,))),
        ({"name": "gdpo"}, scored({"a": 1, "b": 2}, (2, 0), (0, 1)), scored({"a": 1, "b": 2}, (2, 0), (2, 0))),
    ],
)
def test_dynamic_sampling_goes_by_the_advantages(settings, kept, idle):
    algorithm = AlgorithmSettings(**settings, dynamic_sampling={"enabled": True})
    assert replace_equal_groups(algorithm, [kept, idle], lambda count, retry: [kept]) == ([kept, kept], [idle])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("algorithm.name=pass_at_k rollout.group_size=4", "must be below rollout.group_size"),
        (
            "algorithm.name=gdpo algorithm.kl.term=k1-in-reward algorithm.kl.enters=before-baseline",
            "algorithm.kl.enters=after-scaling",
        ),
        ("algorithm.name=gdpo algorithm.baseline=greedy", "a baseline from the group itself"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(overrides, words):
    with pytest.raises(InputError, match=words):
        load_config("quickstart", overrides.split())
