"""The supervised loss and its gradient, against one plain forward pass for each turn."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo.rollout.batches import compute_advantages
from grpo.types import Trajectory
from tests.support.learning import (
    assert_same_gradient,
    build_learner,
    learner_spec,
    random_groups,
    record_gradients,
    turn,
)
from tests.support.ranks import RankProcesses
from tests.support.supervised import naive_loss_and_gradient, supervise

TRAIN = {"max_grad_norm": None, "learning_rate": 0.0}


def worked(seed, count, most_turns, opening=3):
    """Lists of turns. A later context holds a tool's reply, and sometimes only the start of what went before."""
    rng = random.Random(seed)
    shared, examples = rng.choices(range(4, 64), k=opening), []
    for _ in range(count):
        context, turns = shared + rng.choices([5, 6, 7], k=rng.randint(1, 4)), []
        for _ in range(rng.randint(1, most_turns)):
            turns.append(turn(context, tokens := rng.choices([2, 5, 6], k=rng.randint(1, 6))))
            context = context + tokens[: rng.choice([1, 9, 9])] + rng.choices([8, 9], k=rng.randint(1, 3))
        examples.append(turns)
    return examples


@pytest.fixture(scope="module")
def plain(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny())


@pytest.mark.parametrize("most_turns", [1, 3])
@pytest.mark.parametrize(
    ("opening", "settings"),
    [(3, {}), (3, {"micro_batch_tokens": 12}), (3, {"prefix_tree": False}), (70, {"micro_batch_tokens": 90})],
)
def test_any_split_gives_the_naive_loss_and_gradient_at_any_temperature(tiny, plain, most_turns, opening, settings):
    examples = worked(0, 7, most_turns, opening)
    learner = build_learner(learner_spec(tiny(), train=TRAIN, temperature=0.6, **settings))
    loss, gradient = supervise(learner, list(map(Trajectory.from_turns, examples)))
    expected_loss, expected = naive_loss_and_gradient(plain, examples)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_same_gradient(gradient, expected)


def test_so_do_three_ranks_also_when_some_have_no_example(tiny, plain):
    with RankProcesses(3) as ranks:
        for count, opening, tokens in ((7, 3, 20), (2, 3, None), (7, 70, 90)):
            examples = worked(1, count, 3, opening)
            ranks.build(learner_spec(tiny(), train=TRAIN, micro_batch_tokens=tokens))
            loss, gradient = ranks.run(supervise, list(map(Trajectory.from_turns, examples)))
            expected_loss, expected = naive_loss_and_gradient(plain, examples)
            assert loss == pytest.approx(expected_loss, rel=1e-5)
            assert_same_gradient(gradient, expected)


@pytest.mark.parametrize(("minibatches", "shares"), [(1, [[0, 1]]), (3, [[0], [1], [0]])])
def test_a_weight_adds_that_much_of_it_to_each_update_of_rl(tiny, plain, minibatches, shares):
    groups, examples = random_groups(0), worked(2, 2, 2)
    spec = replace(learner_spec(tiny(), train=TRAIN | {"minibatches": minibatches}), supervised_weight=0.3)
    gradients, metrics = [], []
    for given in ((), list(map(Trajectory.from_turns, examples))):
        gradients.append(record_gradients(learner := build_learner(spec)))
        metrics.append(learner.step(groups, compute_advantages(learner.algorithm, groups), 1, given).metrics)
    losses, expected = zip(
        *(naive_loss_and_gradient(plain, [examples[n] for n in share]) for share in shares), strict=True
    )
    for without, mixed, own in zip(*gradients, expected, strict=True):
        assert_same_gradient(mixed, without + 0.3 * own)
    assert metrics[1]["supervised/loss"] == pytest.approx(torch.tensor(losses).mean().item(), rel=1e-5)
    assert metrics[1]["loss"] == pytest.approx(metrics[0]["loss"] + 0.3 * metrics[1]["supervised/loss"], rel=1e-5)
