"""Thinning: over every possible draw, the mean gradient and the mean metrics are those of the whole batch."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from grpo.config.algorithm import KLSettings
from grpo.learner import thinning
from grpo.objective.thinning import chances, draw_kept, gradient_sizes
from grpo.types import TrainingGroup
from tests.support.learning import (
    assert_same_gradient,
    drifted_learner,
    from_turns,
    learn,
    make_learner,
    mostly_equal,
    naive_models,
    random_episodes,
    random_groups,
    record_gradients,
)

pytestmark = pytest.mark.quick
STILL = {"learning_rate": 0.0, "max_grad_norm": None}
THIN = {"thinning": True}
UNBIASED = ["loss", "entropy", "kl/mean", "kl/k1", "kl/k2", "kl/sequence_k1", "kl/sequence_k2", "kl/sequence_k3"]


def every_draw(learner, groups, monkeypatch):
    """Yields each draw's chance, its updates' gradients, and its metrics."""
    seen, gradients = [], record_gradients(learner)
    monkeypatch.setattr(thinning, "draw_kept", lambda chances, _: seen.append(chances) or chances > 0)
    learn(learner, groups, 1)
    assert (seen[0] < 0.9).sum() >= 2
    for kept in map(np.array, product(*([True] if chance == 1 else [False, True] for chance in seen[0]))):
        monkeypatch.setattr(thinning, "draw_kept", lambda *_, kept=kept: kept)
        gradients.clear()
        metrics = learn(learner, groups, 1)
        assert metrics["groups/thinned"] == (~kept).sum()
        yield np.where(kept, seen[0], 1 - seen[0]).prod(), torch.stack(gradients), metrics


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ({}, {}),
        ({"aggregation": "token-mean", "kl": {"term": "k2-as-loss", "level": "sequence"}}, {"micro_batch_tokens": 9}),
        ({"name": "rloo"}, {"micro_batch_tokens": 9}),  # whose baseline needs the penalties of other trees
        ({"scale": "batch", "kl": {"term": "k1-in-reward", "level": "token"}}, {"prefix_tree": False}),
    ],
)
def test_the_mean_over_all_draws_is_the_naive_gradient(tiny, monkeypatch, algorithm, options):
    """The sampler's log-probs are made up, so the sizes are misjudged. That must not bias anything."""
    algorithm = THIN | algorithm | {"kl": algorithm.get("kl", {}) | {"beta": 0.02}}
    groups, learner = mostly_equal(random_groups(1, prompts=4)), drifted_learner(tiny(), algorithm, STILL, **options)
    shares, gradients, metrics = zip(*every_draw(learner, groups, monkeypatch), strict=True)
    expected = naive_models(tiny()).gradient(learner, groups)
    assert_same_gradient(sum(share * found[0] for share, found in zip(shares, gradients, strict=True)), expected)
    assert (gradients[0][0] - expected).norm() > 0.01 * expected.norm()
    whole = learn(drifted_learner(tiny(), algorithm | {"thinning": False}, STILL, **options), groups, 1)
    for name in UNBIASED:
        assert np.dot(shares, [each[name] for each in metrics]) == pytest.approx(whole[name], rel=1e-4, abs=1e-6)
    assert metrics[0]["tokens/packed"] < metrics[-1]["tokens/packed"] == whole["tokens/packed"]


def test_each_minibatch_of_episodes_keeps_its_expected_gradient(tiny, monkeypatch):
    """The second minibatch has no group with an advantage, so some draws leave it empty."""
    groups, train = mostly_equal(from_turns(random_episodes(2, prompts=4, lost=0.4))), STILL | {"minibatches": 2}
    whole = drifted_learner(tiny(), {}, train)
    expected, draws = record_gradients(whole), every_draw(drifted_learner(tiny(), THIN, train), groups, monkeypatch)
    learn(whole, groups, 1)
    for found, wanted in zip(sum(share * gradients for share, gradients, _ in draws), expected, strict=True):
        assert_same_gradient(found, wanted)


def test_with_the_policys_own_samples_every_draw_logs_the_whole_batchs_kl(tiny, monkeypatch):
    groups, whole = mostly_equal(random_groups(1, prompts=4)), drifted_learner(tiny(), {}, STILL)
    for group in groups:
        for each, logprobs in zip(group.trajectories, whole.logprobs(group.trajectories), strict=True):
            each.sampler_logprobs = np.float32(logprobs)
    expected = learn(whole, groups, 1)
    for _, _, metrics in every_draw(drifted_learner(tiny(), THIN, STILL), groups, monkeypatch):
        assert metrics["kl/mean"] == pytest.approx(expected["kl/mean"], rel=1e-3)
        assert metrics["sync/logprob_gap"] < 1e-5


def test_the_sizes_by_hand():
    """k3's derivative is 1 − u, and a logit's gradient is 1 − π times its log-prob's."""
    sampler, reference = torch.tensor([[0.5, 0.1, 0.3]] * 2).log(), torch.tensor([[0.25, 0.9, 0.9]] * 2).log()
    inputs = sampler, reference, torch.tensor([0.0, 1.0]), torch.tensor([[True, True, False], [True, False, False]])
    by_hand = [0.1 * np.hypot(0.5 * 0.5, 8 * 0.9), (1 - 0.1 * 0.5) * 0.5]
    assert gradient_sizes(KLSettings(), 0.1, *inputs).tolist() == pytest.approx(by_hand)
    by_hand = [0.1 * np.log(9 / 2) * np.hypot(0.5, 0.9), (1 - 0.1 * np.log(2)) * 0.5]
    assert gradient_sizes(KLSettings(term="k1-in-reward"), 0.1, *inputs).tolist() == pytest.approx(by_hand)


def test_the_variance_grows_by_at_most_a_quarter():
    rng = np.random.default_rng(0)
    for squares in rng.lognormal(0, rng.uniform(0, 5, (200, 1)), (200, 16)):
        assert (squares * (1 / chances(squares) - 1)).sum() <= squares.sum() / 4
    assert chances(np.array([15.0, 1, 0, 0])).tolist() == [1, 0.5, 0.125, 0.125]
    for unknown in (0, np.inf, np.nan):
        assert chances(np.array([unknown, 0])).tolist() == [1, 1]


def test_draws_follow_their_chances_and_the_seed():
    given = np.repeat([0.125, 0.5, 1], 4000)
    kept = draw_kept(given, (0, 1))
    assert kept.reshape(3, -1).mean(1) == pytest.approx([0.125, 0.5, 1], abs=0.02)
    assert (kept == draw_kept(given, (0, 1))).all()
    assert (kept != draw_kept(given, (0, 2))).any()


def test_where_the_kl_term_is_as_strong_as_the_reward_nothing_large_is_left_out(tiny, monkeypatch):
    seen, groups = [], mostly_equal(random_groups(1, prompts=8))
    monkeypatch.setattr(thinning, "draw_kept", lambda chances, _: seen.append(chances[1:].mean()) or chances > 0)
    for beta in (0.001, 10):
        learn(drifted_learner(tiny(), THIN | {"kl": {"beta": beta}}, STILL), groups, 1)
    assert seen[0] == 0.125
    assert seen[1] > 0.7


def test_a_learner_that_was_loaded_draws_as_the_one_that_went_on(tiny, tmp_path):
    groups, train = mostly_equal(random_groups(1, prompts=8)), {"learning_rate": 1e-2}
    steady, resumed = make_learner(tiny(), THIN, train), make_learner(tiny(), THIN, train)
    learn(steady, groups, 1)
    steady.save(tmp_path)
    resumed.load(tmp_path, 1)
    steps = [[learn(learner, groups, step) for step in (2, 3, 4)] for learner in (steady, resumed)]
    assert steps[0] == steps[1]
    assert all(row["groups/thinned"] for row in steps[0])
    assert len({row["tokens/packed"] for row in steps[0]}) > 1
    assert all(map(torch.equal, steady.model.parameters(), resumed.model.parameters()))


@pytest.mark.parametrize(
    "algorithm",
    [
        {"thinning": False},
        {"kl": {"term": "none", "measure": "estimates"}},
        {"kl": {"term": "exact"}},
        {"kl": {"measure": "exact"}},
        {"kl": {"term": "k1-in-reward", "enters": "before-baseline"}},
        {"entropy_bonus": 0.1},
        {"old_kl": {"limit": 0.1}},
    ],
)
def test_what_cannot_be_judged_without_the_policy_is_not_thinned(tiny, algorithm):
    learner = drifted_learner(tiny(), THIN | algorithm, STILL)
    assert "groups/thinned" not in learn(learner, mostly_equal(random_groups(1, prompts=8)), 1)


def test_a_batch_without_any_advantage_is_kept_whole(tiny):
    groups = mostly_equal(random_groups(1, prompts=8))[1:]
    assert learn(drifted_learner(tiny(), THIN, STILL), groups, 1)["groups/thinned"] == 0


def test_a_group_without_tokens_changes_no_chance(tiny, monkeypatch):
    seen, groups = [], mostly_equal(random_groups(1, prompts=4))
    monkeypatch.setattr(thinning, "draw_kept", lambda chances, _: seen.append(chances.tolist()) or chances > 0)
    for lost in ([], from_turns([TrainingGroup(([],) * 4, (None,) * 4)])):
        learn(drifted_learner(tiny(), THIN, STILL), groups + lost, 1)
    assert seen[1] == [*seen[0], 1]


def test_it_goes_by_the_advantages_and_not_by_the_rewards(tiny):
    """Against a greedy sample, equal rewards have an advantage."""
    groups = [replace(group, greedy_reward=2.0) for group in mostly_equal(random_groups(1, prompts=8))]
    groups[1] = replace(groups[1], greedy_reward=1.0)
    assert learn(drifted_learner(tiny(), THIN | {"name": "remax"}, STILL), groups, 1)["groups/thinned"] <= 1
