"""The sketched gradients of several objectives on one batch, against naive autograd."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from grpo.config.algorithm import AlgorithmSettings
from grpo.experiments.kl_audit.terms import TABLE, as_in_table, probes_for
from grpo.learner.probes import Prober
from grpo.learner.sketch import PIECE, SIZE, CountSketch
from tests.support import naive
from tests.support.learning import (
    MAX_NEW_TOKENS,
    assert_same_gradient,
    build_learner,
    drifted_learner,
    from_turns,
    learn,
    learner_spec,
    naive_models,
    random_episodes,
    random_groups,
    record_gradients,
)
from tests.support.own_objective import restated
from tests.support.ranks import RankProcesses, drift_apart

SEED = 5


def probe(learner, groups):
    return learner.probe(groups, probes_for(learner.algorithm, groups), SEED)


def sketch_of(learner, gradient):
    """Of the trained weights' gradients, given as one vector."""
    weights = list(learner.model.parameters())
    pieces = iter(gradient.split([each.numel() for each in weights if each.requires_grad]))
    return CountSketch(SEED, torch.device("cpu"))(next(pieces) if each.requires_grad else None for each in weights)


@pytest.mark.quick
def test_a_sketch_keeps_inner_products_with_the_variance_that_the_intervals_assume():
    """Equal pieces of one sign are the worst case for a table that they share."""
    torch.manual_seed(0)
    x = [torch.ones(2 * PIECE + 5), torch.ones(300, 200)]
    y = [each + 2 * torch.randn_like(each) for each in x]
    xx, xy, yy = (sum(float((a * b).sum()) for a, b in zip(*pair, strict=True)) for pair in ((x, x), (x, y), (y, y)))
    sketches = (CountSketch(seed, torch.device("cpu")) for seed in range(24))
    errors = torch.tensor([sketch(x) @ sketch(y) - xy for sketch in sketches]) / ((xx * yy + xy**2) / SIZE) ** 0.5
    assert abs(errors.mean()) < 3 / 24**0.5
    assert 0.6 < errors.std() < 1.4


@pytest.mark.parametrize(
    ("algorithm", "settings", "as_episodes"),
    [
        ({"kl": {"beta": 0.3}}, {}, False),
        ({"kl": {"term": "k1-in-reward", "enters": "before-baseline", "beta": 0.3}}, {"micro_batch_tokens": 14}, True),
    ],
    ids=["one tree", "episodes whose groups span trees"],
)
def test_each_gradient_is_the_naive_one(tiny, algorithm, settings, as_episodes):
    learner, models = drifted_learner(tiny(), algorithm, **settings), naive_models(tiny())
    groups = random_episodes(1, prompts=2, size=3) if as_episodes else random_groups(1, prompts=2, size=3, unscored=0.3)
    assert as_episodes or any(None in group.rewards for group in groups)
    found = probe(learner, from_turns(groups) if as_episodes else groups)
    policy, weights = naive.memoised(models.policy), list(models.policy.parameters())
    models.policy.load_state_dict(models.drifted_weights)

    def expected(loss):
        gradients = torch.autograd.grad(loss, weights, retain_graph=True)
        return sketch_of(learner, torch.cat([each.flatten() for each in gradients]))

    def loss(groups, settings):
        return naive.loss((policy, models.old, models.reference), groups, settings, 1.0, MAX_NEW_TOKENS)

    unrewarded = [replace(group, rewards=(0.0,) * 3) for group in groups]
    for kl, sketch in zip(TABLE[:-1], found.of_probes, strict=False):
        assert_same_gradient(sketch, expected(loss(unrewarded, as_in_table(kl))))
    none, reward, term = found.of_probes[-3:]
    assert not none.any()
    assert_same_gradient(reward, expected(loss(groups, AlgorithmSettings(kl={"term": "none"}))))
    assert_same_gradient(reward + term, expected(loss(groups, learner.algorithm)))
    samples = [each for group in groups for each in group.trajectories]
    tables = [[naive.sampled(model, each, 1.0)[0] for model in (policy, models.reference)] for each in samples]
    forward = sum(torch.nn.functional.kl_div(*pair, reduction="sum", log_target=True) for pair in tables)
    assert_same_gradient(found.of_forward_kl, expected(forward / (len(samples) * MAX_NEW_TOKENS)))


def test_equal_gradients_share_a_backward_pass_and_a_users_estimator_is_measured(tiny):
    learner = drifted_learner(tiny(), restated(term="k3", beta=0.3))
    with mock.patch.object(Prober, "_backward", autospec=True, side_effect=Prober._backward) as backward:
        found = probe(learner, random_groups(2)).of_probes
    assert backward.call_count == 11 + 1 + 2  # the table's distinct gradients, the forward KL, and the run's two
    assert_same_gradient(found[len(TABLE)], found[[kl.summary() for kl in TABLE].index("k3-as-loss by token, beta 1")])


@pytest.mark.parametrize("options", [{"lora": {"rank": 2}}, {"activation_checkpointing": True, "prefix_tree": False}])
def test_the_runs_two_gradients_add_up_to_that_of_its_next_step(tiny, options):
    learner = drifted_learner(tiny(), {"kl": {"beta": 0.3}}, {"max_grad_norm": None}, temperature=0.7, **options)
    groups, gradients = random_groups(3, prompts=2, size=3), record_gradients(learner)
    found = probe(learner, groups).of_probes
    learn(learner, groups, 1)
    assert_same_gradient(found[-2] + found[-1], sketch_of(learner, gradients[0]))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora": {"rank": 2}, "activation_checkpointing": True}], ids=["full", "lora"])
def test_two_ranks_find_the_inner_products_of_one(tiny, options):
    """Each rank sketches its own shards, so the sketches differ, and agree only in their inner products."""
    spec, groups = learner_spec(tiny(), micro_batch_tokens=24, **options), random_groups(0, prompts=2, size=7)
    drift_apart(alone := build_learner(spec))
    with RankProcesses(2) as ranks:
        ranks.build(spec)
        ranks.run(drift_apart)
        first, second = ranks.each(probe, groups)
    assert torch.equal(first.of_probes, second.of_probes)
    ours, theirs = (torch.cat([each.of_probes, each.of_forward_kl[None]]) for each in (first, probe(alone, groups)))
    norms = theirs.norm(dim=1)
    assert ((ours @ ours.T - theirs @ theirs.T).abs() <= 4 * (4 / SIZE) ** 0.5 * norms * norms[:, None]).all()
