"""A prefix that is computed once for all micro-batches, against the naive loss, which computes it for every turn."""

from dataclasses import replace

import pytest

from grpo.learner import packing
from grpo.learner.packing import plan_micro_batches, shared_prefix
from grpo.types import Trajectory
from tests.support.learning import (
    assert_same_gradient,
    drifted_learner,
    from_turns,
    learn,
    naive_models,
    prefixed_episodes,
    record_gradients,
    record_weights,
    trajectory,
    turn,
)


def count_tokens(model):
    read = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    return read


@pytest.mark.parametrize(
    ("architecture", "algorithm", "train", "options"),
    [
        ("llama", {}, {}, {}),
        (
            "qwen3",
            {"kl": {"term": "k1-in-reward", "enters": "before-baseline"}},
            {"epochs": 2},
            {"activation_checkpointing": True},
        ),
        ("gpt2", {"kl": {"term": "exact-as-loss"}}, {}, {}),
    ],
)
def test_the_gradient_is_the_naive_one(tiny, architecture, algorithm, train, options):
    folder, groups = tiny(architecture, max_position_embeddings=128), prefixed_episodes(0)
    learner = drifted_learner(folder, algorithm, train | {"max_grad_norm": None}, micro_batch_tokens=85, **options)
    read, seen, weights = count_tokens(learner.model), record_gradients(learner), record_weights(learner)
    learn(learner, from_turns(groups), 1)
    assert max(read) > 64 > min(read)
    for found, at in zip(seen, weights, strict=True):
        assert_same_gradient(found, naive_models(folder).gradient(learner, groups, at))


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"lora": {"rank": 2}}, 1e-4), ({"dtype": "bfloat16"}, 0.03)], ids=["lora", "bfloat16"]
)
def test_the_prefix_is_read_once_and_the_gradient_stays(tiny, monkeypatch, options, tolerance):
    def step():
        learner = drifted_learner(tiny("llama"), {"kl": {"term": "none"}}, micro_batch_tokens=85, **options)
        read, seen = count_tokens(learner.model), record_gradients(learner)
        assert learn(learner, groups, 1)["tokens/packed"] == sum(read)
        return read, seen[0]

    groups = from_turns(prefixed_episodes(1))
    groups[0] = replace(groups[0], rewards=(1.0,) * 4)  # the first pass has no gradient
    once, shared = step()
    monkeypatch.setitem(packing.MIN_SHARED_PREFIX, "cpu", 1000)
    repeated, plain = step()
    assert len(repeated) > 3
    assert sum(repeated) - sum(once) == (len(repeated) - 1) * once[0]
    assert_same_gradient(shared, plain, tolerance)


def test_the_prefix_ends_where_a_branch_differs_or_a_token_predicts_a_choice():
    def prefix(*rows, at_least=1, budget=1):
        micro_batches = plan_micro_batches(rows, [range(len(rows))], budget, 0, 1)
        return shared_prefix(rows, micro_batches, at_least).tolist()

    long, same = trajectory([1, 2, 3, 4, 5], [6]), trajectory([1, 2, 3, 4, 5], [7])
    assert prefix(long, same, trajectory([1, 2, 3, 4, 5, 6], [7])) == [1, 2, 3, 4]
    assert prefix(long, trajectory([1, 2, 9, 4, 5], [6])) == [1, 2]
    assert prefix(long, trajectory([1, 2], [3, 4, 5, 6, 7])) == [1]
    assert prefix(long, Trajectory.from_turns([turn([1, 2, 3, 4, 5], [6]), turn([1, 8, 3], [6])])) == [1]
    assert prefix(long, same, at_least=5) == prefix(long, same, budget=100) == prefix(long, same, budget=None) == []
