"""Learning from samples that were drawn under top-k, against enumeration and against the naive loss."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo.types import TrainingGroup, Trajectory
from tests.support import naive
from tests.support.learning import (
    MAX_NEW_TOKENS,
    assert_same_gradient,
    gradient,
    learn,
    make_learner,
    random_groups,
    record_gradients,
)

PROMPT, TEMPERATURE, TOP_K, LENGTH, BETA = (1, 7, 9), 0.7, 2, 2, 0.5


def reward(completion):
    return (sum(completion) % 5) / 4


def language(model, reference, prefix=()):
    """Each completion that top-k allows, its kept tokens, and its log-prob under the truncated policy and reference."""
    if len(prefix) == LENGTH:
        return [(prefix, (), 0.0, 0.0)]
    ours, theirs = (naive.distributions(m, PROMPT + prefix, TEMPERATURE)[-1] for m in (model, reference))
    top = ours.topk(TOP_K).indices
    here = zip(top.tolist(), ours[top].log_softmax(0), theirs[top].log_softmax(0).detach(), strict=True)
    return [
        (completion, ((token, *set(top.tolist()) - {token}), *kept), first + later, first_ref + later_ref)
        for token, first, first_ref in here
        for completion, kept, later, later_ref in language(model, reference, (*prefix, token))
    ]


@pytest.mark.parametrize("term", ["none", "k1-in-reward", "exact"])
def test_the_expected_gradient_under_top_k_is_that_of_the_truncated_policy(tiny, term):
    """Every group of two is learned from, and weighted by its probability under the sampler."""
    folders = tiny("llama"), tiny("llama", initializer_range=0.1)
    model, reference = (AutoModelForCausalLM.from_pretrained(folder) for folder in folders)
    outcomes = language(model, reference)
    assert sum(logprob.exp().item() for _, _, logprob, _ in outcomes) == pytest.approx(1)
    beta = BETA * (term != "none")
    objective = sum(ours.exp() * (reward(text) - beta * (ours - theirs)) for text, _, ours, theirs in outcomes)
    (-objective / MAX_NEW_TOKENS).backward()

    algorithm = {"name": "rloo", "kl": {"term": term, "beta": BETA}}
    train = {"learning_rate": 0.0, "max_grad_norm": None}
    learner = make_learner(folders[0], algorithm, train, TEMPERATURE, reference=folders[1])
    seen, chances = record_gradients(learner), []
    positions = tuple(range(len(PROMPT), len(PROMPT) + LENGTH))
    for pair in itertools.product(outcomes, repeat=2):
        trajectories = tuple(Trajectory(PROMPT + text, positions, (0.0,) * LENGTH, kept) for text, kept, _, _ in pair)
        learn(learner, [TrainingGroup(trajectories, tuple(reward(text) for text, *_ in pair))], 1)
        chances.append((pair[0][2] + pair[1][2]).exp().item())
    assert_same_gradient(sum(chance * each for chance, each in zip(chances, seen, strict=True)), gradient(model))


def with_kept(group, rng):
    """Sets of any size, which differ even between samples that share a prefix."""

    def kept(token):
        return (token, *rng.sample([other for other in range(64) if other != token], rng.randint(0, 9)))

    trajectories = (
        replace(t, kept=tuple(kept(t.token_ids[p]) for p in t.sampled_positions)) for t in group.trajectories
    )
    return replace(group, trajectories=tuple(trajectories))


@pytest.mark.parametrize("term", ["k3-as-loss", "k1-in-reward", "exact"])
def test_the_gradient_is_the_naive_one_over_the_kept_tokens(tiny, term):
    folders = tiny("gemma2"), tiny("gemma2", initializer_range=0.1)
    algorithm = {"kl": {"term": term, "beta": 0.3}, "entropy_bonus": 0.1}
    learner = make_learner(
        folders[0], algorithm, {"max_grad_norm": None}, 0.8, reference=folders[1], logit_chunk_tokens=3
    )
    rng = random.Random(0)
    groups = [with_kept(group, rng) for group in random_groups(1)]
    model, reference = (AutoModelForCausalLM.from_pretrained(f, attn_implementation="eager") for f in folders)
    naive.loss((model, model, reference), groups, learner.algorithm, 0.8, MAX_NEW_TOKENS).backward()
    seen = record_gradients(learner)
    assert all(torch.tensor(list(learn(learner, groups, 1).values())).isfinite())
    assert_same_gradient(seen[0], gradient(model))
