"""Switching the KL term alone keeps the meaning of β. The expected gradients are sums over every possible group."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from grpo.config.algorithm import AlgorithmSettings
from grpo.objective.kl import kl_in_reward
from grpo.objective.loss import PolicyOutputs, Targets, policy_loss, sample_weights
from tests.objective.test_expected_gradients import BETA, World

NEAR = 1e-4  # how far the policy's logits are from the reference's
TERMS = [{"term": term} for term in ("k3-as-loss", "k2-as-loss", "exact-as-loss", "k1-in-reward", "exact")]
TERMS += [{"term": "k1-in-reward", "level": "token"}, {"term": "k3-as-loss", "level": "sequence"}]


def pull(stop, rewards, kl, shift=None, **settings):
    """What the term adds to the gradient, and β times the gradient of the reverse KL."""
    world, preset = World(stop), AlgorithmSettings()
    world.logits = (world.reference + NEAR * (world.other if shift is None else torch.tensor(shift))).requires_grad_()
    given = {"equal": torch.ones_like(world.rewards), "0 or 1": world.rewards.round(), "any": world.rewards}[rewards]
    settings = {key: getattr(preset, key) for key in ("baseline", "scale", "aggregation")} | settings
    with_term, without = (world.step(rewards=given, kl=each, **settings) for each in (kl, {"term": "none"}))
    return (with_term - without).detach(), BETA * world.formula("reverse").detach()


@pytest.mark.parametrize("rewards", ["equal", "0 or 1", "any"])
@pytest.mark.parametrize("kl", TERMS, ids=str)
@pytest.mark.parametrize(
    ("stop", "settings"), [(None, {}), (0, {"aggregation": "constant"}), (None, {"scale": "none"})]
)
def test_each_term_pulls_as_the_reverse_kl_does_to_first_order(stop, settings, kl, rewards):
    found, expected = pull(stop, rewards, kl, **settings)
    assert (found - expected).norm() < 10 * NEAR * expected.norm()


def test_in_another_trainers_order_beta_cancels_where_rewards_are_equal():
    found, expected = pull(None, "equal", {"term": "k1-in-reward", "enters": "before-baseline"})
    assert found.norm() > 100 * expected.norm()


@pytest.mark.parametrize("rewards", ["equal", "0 or 1"])
@pytest.mark.parametrize(("shift", "ratio"), [(None, 1.01), ([1.0, 0.0, 0.0], 0.95)], ids=["any way", "to stop sooner"])
def test_sample_mean_bends_the_terms_apart_where_lengths_differ(rewards, shift, ratio):
    """docs/kl.md gives these figures."""
    k3, k1 = (pull(0, rewards, {"term": term}, shift)[0] for term in ("k3-as-loss", "k1-in-reward"))
    assert float((k1 * k3).sum() / k3.square().sum()) == pytest.approx(ratio, abs=0.005)


def test_and_more_so_where_they_differ_widely():
    """One logit decides at every token whether to stop. Row n of the batch is the sample that stops at token n."""
    mask, stops = torch.ones(300, 300).tril().bool(), torch.eye(300).bool()

    def gradient(term):
        settings = AlgorithmSettings(kl={"term": term})
        start = torch.tensor(0.1, dtype=torch.float64).logit()
        logit = (start + NEAR).requires_grad_()
        policy, reference = (logsigmoid(torch.where(stops, each, -each)) * mask for each in (logit, start))
        old = policy.detach()
        gains = -kl_in_reward(settings.kl, old, reference, 0 * old, mask)
        weights = old.sum(-1).exp() * sample_weights(settings.aggregation, mask, 300)
        loss = policy_loss(
            settings, 1, PolicyOutputs(policy, old, old), Targets(old, old, reference, gains, mask, weights)
        )
        return torch.autograd.grad(loss.value, logit)[0]

    assert float(gradient("k1-in-reward") / gradient("k3-as-loss")) == pytest.approx(0.73, abs=0.005)
