"""The objective's expected gradient, over every possible group, against the formulas of docs/kl.md.

The formulas are written with plain loops over a tree of prefixes, and share no code with the objective.
"""

import itertools

import pytest
import torch

from grpo.config.algorithm import AlgorithmSettings
from grpo.objective.advantages import advantages
from grpo.objective.kl import exact_kl, kl_in_reward
from grpo.objective.loss import PolicyOutputs, Targets, policy_loss, sample_weights

VOCABULARY, LENGTH, BETA = 3, 3, 0.7


class World:
    """Responses of up to three tokens, a softmax at each prefix, and an arbitrary reward."""

    def __init__(self, stop):
        everything = [s for n in range(LENGTH + 1) for s in itertools.product(range(VOCABULARY), repeat=n)]
        self.prefixes = [s for s in everything if len(s) < LENGTH and stop not in s]
        self.responses = [s for s in everything if s[:-1] in self.prefixes and s not in self.prefixes]
        draw = torch.Generator().manual_seed(0)
        tables = torch.randn(3, len(self.prefixes), VOCABULARY, dtype=torch.float64, generator=draw)
        self.logits = tables[0].clone().requires_grad_()
        self.reference, self.other = tables[1].log_softmax(-1), tables[2].log_softmax(-1)
        self.rewards = torch.rand(len(self.responses), dtype=torch.float64, generator=draw)

    @property
    def policy(self):
        return self.logits.log_softmax(-1)

    def probability(self, table, tokens):
        steps = (table[self.prefixes.index(tokens[:t]), token] for t, token in enumerate(tokens))
        return sum(steps, torch.tensor(0.0, dtype=torch.float64)).exp()

    def reward(self):
        return sum(self.probability(self.policy, y) * r for y, r in zip(self.responses, self.rewards, strict=True))

    def divergence(self, p, q):
        pairs = ((self.probability(p, y), self.probability(q, y)) for y in self.responses)
        return sum(a * (a / b).log() for a, b in pairs)

    def over_prefixes(self, values):
        """Σ_s d(s)·value(s), where d(s), the chance of reaching s, is held constant by `gradient`."""
        return [(self.probability(self.policy, s), values[i]) for i, s in enumerate(self.prefixes)]

    def gradient(self, value):
        pieces = value if isinstance(value, list) else [(1, value)]
        options = {"retain_graph": True, "create_graph": True}
        return sum(weight * torch.autograd.grad(piece, self.logits, **options)[0] for weight, piece in pieces)

    def formula(self, name):
        policy, reference = self.policy, self.reference
        if name == "no divergence":
            return self.formula("reverse") - self.formula("local forward")
        p, q = (reference, policy) if "forward" in name else (policy, reference)
        local = self.over_prefixes((p.exp() * (p - q)).sum(-1))
        return (name != "zero") * self.gradient(local if "local" in name else self.divergence(p, q))

    def step(self, k=2, old=None, sampler=None, rewards=None, greedy=None, **settings):
        """The expected gradient of the trainer's loss for one group of k, times the constant length."""
        defaults = {"baseline": "leave-one-out", "scale": "none", "aggregation": "constant"}
        settings = AlgorithmSettings(**defaults | settings)
        policy = self.policy
        old = policy.detach() if old is None else old
        sampler = old if sampler is None else sampler
        groups = torch.cartesian_prod(*[torch.arange(len(self.responses))] * k).view(-1, k)
        chance = torch.stack([self.probability(sampler, y) for y in self.responses])[groups].prod(-1)

        def padded(entry):  # with a value that would show if it counted
            rows = [[entry(y, t) if t < len(y) else 1 for t in range(LENGTH)] for y in self.responses]
            return torch.tensor(rows)[groups]

        at, token = padded(lambda y, t: self.prefixes.index(y[:t])), padded(lambda y, t: y[t])
        mask = padded(lambda y, t: 0) == 0
        exact, entropy = exact_kl(policy, self.reference)[at], -(policy.exp() * policy).sum(-1)[at]
        penalties = BETA * kl_in_reward(settings.kl, old[at, token], self.reference[at, token], exact, mask)
        greedy = None if greedy is None else torch.full((len(groups),), greedy, dtype=torch.float64)
        rewards = (self.rewards if rewards is None else rewards)[groups]
        gains = advantages(settings, rewards, penalties, mask, greedy=greedy)
        weights = chance[:, None] * torch.stack([sample_weights(settings.aggregation, each, LENGTH) for each in mask])
        constants = (sampler[at, token], old[at, token], self.reference[at, token], gains, mask, weights)
        scores = PolicyOutputs(*(values.flatten(0, 1) for values in (policy[at, token], entropy, exact)))
        loss = policy_loss(settings, BETA, scores, Targets(*(values.flatten(0, 1) for values in constants)))
        return LENGTH * self.gradient(loss.value)


@pytest.fixture(scope="module", params=[None, 0], ids=["fixed length", "variable length"])
def world(request):
    return World(stop=request.param)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)


TERMS = [
    ("none", None, False, "zero"),
    ("k1-in-reward", "sequence", False, "reverse"),
    ("k1-in-reward", "token", False, "reverse"),
    ("k1-as-loss", "sequence", False, "zero"),
    ("k1-as-loss", "token", False, "zero"),
    ("k2-as-loss", "sequence", False, "reverse"),
    ("k2-as-loss", "sequence", True, "reverse"),
    ("k2-as-loss", "token", False, "local reverse"),
    ("k2-as-loss", "token", True, "local reverse"),
    ("k3-as-loss", "sequence", False, "forward"),
    ("k3-as-loss", "sequence", True, "reverse"),
    ("k3-as-loss", "token", False, "local forward"),
    ("k3-as-loss", "token", True, "local reverse"),
    ("k3-in-reward", "sequence", False, "no divergence"),
    ("k3-in-reward", "token", False, "no divergence"),
    ("exact-as-loss", "token", False, "local reverse"),
    ("exact", "token", False, "reverse"),
]


@pytest.mark.parametrize(("term", "level", "weighted", "formula"), TERMS)
def test_each_terms_expected_gradient(world, term, level, weighted, formula):
    expected = BETA * world.formula(formula) - world.gradient(world.reward())
    for enters in ("before-baseline", "after-scaling"):
        kl = {"term": term, "level": level, "importance_weighted": weighted, "enters": enters}
        assert_equal(world.step(kl=kl), expected)


@pytest.mark.parametrize(("k", "greedy"), [(1, 0.9), (2, 0.9), (2, torch.nan)])
def test_remax_is_unbiased_also_in_groups_of_one_and_with_an_unscored_greedy_sample(world, k, greedy):
    expected = BETA * world.formula("reverse") - world.gradient(world.reward())
    assert_equal(world.step(k, greedy=greedy, name="remax", baseline="greedy"), expected)


def test_the_formulas_differ_from_each_other(world):
    for a, b in itertools.combinations({row[-1] for row in TERMS}, 2):
        assert (world.formula(a) - world.formula(b)).abs().max() > 0.01


@pytest.mark.parametrize("formula", ["reverse", "forward", "local reverse", "local forward", "no divergence"])
def test_only_two_of_the_formulas_are_the_gradient_of_anything(world, formula):
    """A gradient's Jacobian is symmetric."""
    rows = [torch.autograd.grad(x, world.logits, retain_graph=True)[0] for x in world.formula(formula).flatten()]
    jacobian = torch.stack(rows).flatten(1)
    asymmetry = (jacobian - jacobian.T).abs().max()
    assert asymmetry < 1e-12 if formula in ("reverse", "forward") else asymmetry > 1e-3


@pytest.mark.parametrize("term", ["k2-as-loss", "k3-as-loss"])
def test_weighted_sequence_terms_stay_right_on_another_policys_samples(world, term):
    def gradient(weighted):
        kl = {"term": term, "level": "sequence", "importance_weighted": weighted}
        return world.step(old=world.other, rewards=torch.zeros_like(world.rewards), kl=kl)

    assert_equal(gradient(True), BETA * world.formula("reverse"))
    assert (gradient(False) - BETA * world.formula("reverse")).abs().max() > 0.01


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("level", ["sequence", "token"])
def test_leave_one_out_is_unbiased_and_the_group_mean_is_a_fixed_share_of_it(world, k, level):
    true = BETA * world.formula("reverse") - world.gradient(world.reward())
    kl = {"term": "k1-in-reward", "level": level, "enters": "before-baseline"}
    assert_equal(world.step(k, kl=kl), true)
    assert_equal(world.step(k, kl=kl, baseline="group-mean"), (k - 1) / k * true)


@pytest.mark.parametrize("kl", [{"term": "k2-as-loss", "level": "sequence"}, {"term": "exact"}])
def test_the_group_mean_raises_the_effective_beta_of_a_term_that_it_does_not_see(world, kl):
    expected = BETA * world.formula("reverse") - 2 / 3 * world.gradient(world.reward())
    assert_equal(world.step(3, kl=kl, baseline="group-mean"), expected)


@pytest.mark.parametrize("surrogate", ["token-ratio", "sequence-ratio", "clipped-weight", "reinforce"])
def test_on_policy_every_surrogate_gives_the_policy_gradient(world, surrogate):
    assert_equal(world.step(surrogate=surrogate, kl={"term": "none"}), -world.gradient(world.reward()))


def test_sequence_weights_undo_a_sampler_mismatch(world):
    mismatch = {"correction": "truncate", "level": "sequence", "max_weight": 1e6}
    ours = world.step(sampler=world.other, mismatch=mismatch, kl={"term": "k1-in-reward"})
    assert_equal(ours, BETA * world.formula("reverse") - world.gradient(world.reward()))


def test_the_entropy_bonus_and_the_old_kl_penalty(world):
    quiet = {"rewards": torch.zeros_like(world.rewards), "kl": {"term": "none"}}
    entropy = world.over_prefixes(-(world.policy.exp() * world.policy).sum(-1))
    assert_equal(world.step(entropy_bonus=0.3, **quiet), -0.3 * world.gradient(entropy))
    penalised = world.step(old=world.other, old_kl={"penalty": 0.3}, **quiet)
    assert_equal(penalised, 0.3 * world.gradient(world.divergence(world.other, world.policy)))
