"""The tuned path against the naive one."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.config.presets import PRESETS
from grpo.experiments.kl_lab.convergence import arms
from grpo.types import TrainingGroup, Trajectory
from tests.support import naive
from tests.support.learning import (
    MAX_NEW_TOKENS,
    assert_same_gradient,
    drifted_learner,
    learn,
    make_learner,
    naive_models,
    plan_packs,
    random_groups,
    record_gradients,
    record_weights,
)

ARCHITECTURES = ["llama", "qwen3", "gpt2", "mistral"]
algorithms = st.fixed_dictionaries(
    {
        "baseline": st.sampled_from(["group-mean", "leave-one-out"]),
        "scale": st.sampled_from(["group", "none"]),
        "aggregation": st.sampled_from(["token-mean", "sample-mean", "constant"]),
        "kl": st.fixed_dictionaries(
            {"term": st.sampled_from(["none", "k3-as-loss", "k1-in-reward"]), "beta": st.just(0.3)},
            optional={"enters": st.just("before-baseline")},
        ),
    }
)


def as_sampled(groups, model, temperature=1.0, noise=0.0):
    """The groups, as if the naive implementation had sampled them."""
    generator = torch.Generator().manual_seed(0)

    def sampled(t):
        logprobs = naive.logprobs(model, t, temperature) + noise * torch.randn(
            len(t.sampled_positions), generator=generator
        )
        return Trajectory(t.token_ids, t.sampled_positions, tuple(logprobs.tolist()))

    return [TrainingGroup(tuple(map(sampled, group.trajectories)), group.rewards) for group in groups]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@settings(max_examples=25)
@given(
    seed=st.integers(),
    budget=st.integers(1, 120),
    chunk=st.integers(1, 40),
    temperature=st.sampled_from([0.6, 1.0, 1.4]),
    algorithm=algorithms,
)
def test_logprobs_and_gradient_equal_the_naive_ones(tiny, architecture, seed, budget, chunk, temperature, algorithm):
    models = naive_models(tiny(architecture))
    learner = drifted_learner(
        tiny(architecture),
        algorithm,
        {"max_grad_norm": None},
        temperature,
        micro_batch_tokens=budget,
        logit_chunk_tokens=chunk,
    )
    groups = as_sampled(random_groups(seed, unscored=0.15), models.old, temperature)
    expected = models.gradient(learner, groups)
    seen = record_gradients(learner)
    metrics = learn(learner, groups, 1)
    assert metrics["sync/logprob_gap"] < 1e-5
    assert metrics["clip/fraction"] == 0
    assert metrics["grad_norm"] == pytest.approx(float(expected.norm()), rel=1e-4)
    assert_same_gradient(seen[0], expected)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "gemma2", "granite", "cohere"])
@settings(max_examples=10)
@given(seed=st.integers(), budget=st.integers(1, 120), chunk=st.integers(1, 40))
def test_each_packed_logprob_and_entropy(tiny, architecture, seed, budget, chunk):
    learner = make_learner(tiny(architecture), temperature=0.7, logit_chunk_tokens=chunk)
    assert learner.models.no_packing_reason is None
    model = naive_models(tiny(architecture)).reference
    trajectories = [t for group in random_groups(seed) for t in group.trajectories]
    for pack in plan_packs(trajectories, [range(len(trajectories))], budget):
        scores = learner.policy.forward(pack, MAX_NEW_TOKENS)
        for row, member in enumerate(pack.members):
            t = trajectories[member]
            table = naive.distributions(model, t.token_ids, 0.7)[[p - 1 for p in t.sampled_positions]]
            entropy = torch.distributions.Categorical(logits=table).entropy()
            close = {"atol": 5e-5, "rtol": 0}
            torch.testing.assert_close(
                scores.logprobs[row, : len(t.sampled_positions)], naive.logprobs(model, t, 0.7), **close
            )
            torch.testing.assert_close(scores.entropy[row, : len(t.sampled_positions)], entropy, **close)


@pytest.mark.parametrize("architecture", ["gemma2", "mamba", "bloom"])
def test_unusual_models_get_the_naive_gradient(tiny, architecture):
    learner, models = (
        drifted_learner(tiny(architecture), train={"max_grad_norm": None}),
        naive_models(tiny(architecture)),
    )
    groups = random_groups(0)
    expected = models.gradient(learner, groups)
    seen = record_gradients(learner)
    learn(learner, groups, 1)
    assert_same_gradient(seen[0], expected)


VARIANTS = [
    *({"name": name} for name in PRESETS if name not in ("dppo", "pass_at_k")),
    {"name": "dppo", "clip": {"low": 0.002, "high": 0.004}},  # a random model's probabilities are all small
    {"name": "pass_at_k", "pass_k": 2},
    *({"kl": kl.model_dump(exclude_unset=True)} for kl in arms(0.3)),
    {"kl": {"term": "k2-as-loss", "importance_weighted": True}},
    {"kl": {"term": "k2-as-loss", "importance_weighted": True, "level": "sequence"}},
    {
        "kl": {"term": "k3-in-reward", "level": "token", "beta": 0.3, "enters": "before-baseline"},
        "surrogate": "sequence-ratio",
    },
    {"kl": {"term": "k1-in-reward", "beta": 0.3, "enters": "before-baseline"}, "scale": "batch"},
    {"kl": {"term": "k1-in-reward", "beta": 0.3, "enters": "after-scaling", "level": "token"}, "scale": "batch"},
    {"kl": {"term": "k1-in-reward", "beta": 0.3, "enters": "after-scaling"}},
    {"kl": {"term": "exact", "beta": 0.3, "enters": "before-baseline"}, "entropy_bonus": 0.2},
    {"kl": {"term": "none", "measure": "exact"}, "entropy_bonus": 0.2, "scale": "batch"},
    {"clip": {"low": 0.1, "high": 0.3, "dual": 1.4}},
    {"old_kl": {"penalty": 0.5}},
    {"surrogate": "clipped-weight"},
    {"surrogate": "sequence-ratio"},
    *(
        {"mismatch": {"correction": correction, "level": level, "min_weight": 0.7, "max_weight": 1.3}}
        for correction in ("truncate", "mask")
        for level in ("token", "sequence")
    ),
]


@pytest.mark.parametrize("algorithm", VARIANTS, ids=str)
def test_every_update_is_the_naive_one_under_any_micro_batching(tiny, algorithm):
    """Two epochs of two minibatches, so three of the four updates are off-policy."""
    train = {"epochs": 2, "minibatches": 2, "learning_rate": 1e-3, "max_grad_norm": None}
    models = naive_models(tiny())
    groups = as_sampled(random_groups(1, prompts=3, size=4, unscored=0.1), models.old, noise=0.2)
    groups = [replace(group, greedy_reward=greedy) for group, greedy in zip(groups, (0.3, None, 1.0), strict=True)]
    for budget in (1, 20, 500):
        learner = drifted_learner(tiny(), algorithm, train, micro_batch_tokens=budget, logit_chunk_tokens=9)
        seen, policies = record_gradients(learner), record_weights(learner)
        assert learn(learner, groups, 1)["old_kl/max"] > 0.02
        for ours, policy, first in zip(seen, policies, [0, 1, 0, 1], strict=True):
            expected = models.gradient(learner, groups, policy, slice(first, None, 2))
            # GSPO's own bounds are so tight that a later update can be clipped to exactly zero.
            assert (ours - expected).norm() <= 1e-4 * expected.norm()
        assert seen[0].norm() > 0


@pytest.mark.parametrize(
    ("algorithm", "passes"),
    [({}, 1), ({"scale": "batch"}, 1), ({"entropy_bonus": 0.1}, 3), ({"kl": {"term": "k3-as-loss"}}, 3)],
)
def test_only_groups_without_any_gradient_skip_the_backward_pass(tiny, algorithm, passes):
    algorithm = {"kl": {"term": "none"}} | algorithm
    models = naive_models(tiny())
    learner = drifted_learner(tiny(), algorithm, {"max_grad_norm": None}, prefix_tree=False)
    rewards = [(0.35,) * 4, (0.0, 1.0, 1.0, 1.0), (1.0, None, 1.0, 1.0)]
    groups = [TrainingGroup(g.trajectories, r) for g, r in zip(random_groups(0), rewards, strict=True)]
    groups = as_sampled(groups, models.old)
    expected = models.gradient(learner, groups)
    seen, backward = record_gradients(learner), []
    learner.model.model.norm.weight.register_hook(backward.append)
    assert learn(learner, groups, 1)["sync/logprob_gap"] < 1e-5  # so every sample was still read
    assert len(backward) == 4 * passes
    assert_same_gradient(seen[0], expected)


def test_a_batch_of_equal_groups_still_lets_momentum_act(tiny):
    seen = record_gradients(learner := make_learner(tiny(), {"kl": {"term": "none"}}))
    learn(learner, [TrainingGroup(group.trajectories, (1.0,) * 4) for group in random_groups(0)], 1)
    assert len(seen[0]) == learner.model.num_parameters()
    assert not seen[0].any()


def test_tokens_between_choices_are_context_and_are_not_trained_on(tiny):
    learner, models = drifted_learner(tiny(), train={"max_grad_norm": None}), naive_models(tiny())
    turns = [Trajectory((1, 5, 6, 7, 8, 9, last), (2, 5, 6), (0.0,) * 3) for last in (10, 11)]
    groups = [TrainingGroup((*turns, Trajectory((1, 5, 8, 7, 8), (2,), (0.0,))), (1.0, 0.0, 0.2))]
    expected = models.gradient(learner, groups)
    seen = record_gradients(learner)
    learn(learner, groups, 1)
    assert_same_gradient(seen[0], expected)


@pytest.mark.parametrize("term", ["none", "k3-as-loss", "exact"])
def test_kl_metrics_equal_the_naive_ones_whatever_the_term(tiny, term):
    old, reference = naive_models(tiny()).old, naive_models(tiny()).reference
    learner = drifted_learner(tiny(), {"kl": {"term": term, "measure": "exact"}}, temperature=0.8)
    groups = random_groups(2)
    trajectories = [t for group in groups for t in group.trajectories]
    samples = [naive.describe(t, 0, (old, old, reference), 0.8) for t in trajectories]
    swapped = [naive.describe(t, 0, (reference, reference, old), 0.8) for t in trajectories]
    expected = {
        "kl/exact_reverse": torch.cat([s.exact for s in samples]),
        "kl/exact_forward": torch.cat([s.exact for s in swapped]),
        "entropy": torch.cat([s.entropy for s in samples]),
    }
    for name, key in (("k1", "kl/k1"), ("k2", "kl/k2"), ("k3", "kl/mean")):
        expected[key] = torch.cat([naive.estimate(name, s.old, s.reference) for s in samples])
        per_sequence = [naive.estimate(name, s.old.sum(), s.reference.sum()) for s in samples]
        expected[f"kl/sequence_{name}"] = torch.stack(per_sequence)
    metrics = learn(learner, groups, 1)
    assert {key: metrics[key] for key in expected} == pytest.approx(
        {key: float(values.mean()) for key, values in expected.items()}, abs=2e-5
    )


def test_clip_and_old_kl_metrics_equal_the_naive_ones(tiny):
    learner = make_learner(tiny(), {"kl": {"term": "none"}}, {"epochs": 2, "learning_rate": 1e-3})
    groups, policies = random_groups(3), []
    learner.optimizer.register_step_pre_hook(lambda *_: policies.append(copy.deepcopy(learner.model)))
    metrics = learn(learner, groups, 1)
    models = (policies[1], policies[0], policies[0])
    described = [
        [naive.describe(t, r, models, 1.0) for t, r in zip(g.trajectories, g.rewards, strict=True)] for g in groups
    ]
    naive.add_advantages(learner.algorithm, described, [None] * len(groups))
    ratio = torch.cat([(s.new - s.old).exp() for group in described for s in group]).detach()
    gain = torch.cat([s.advantages for group in described for s in group])
    low, high = (float(where.float().mean()) / 2 for where in ((ratio < 0.8) & (gain < 0), (ratio > 1.2) & (gain > 0)))
    assert min(low, high) > 0
    assert [metrics[f"clip/{name}fraction"] for name in ("low_", "high_", "")] == pytest.approx([low, high, low + high])
    assert metrics["old_kl/max"] == pytest.approx(float((ratio - 1 - ratio.log()).mean()), rel=1e-4)
