"""`learner.compile` on a CPU, against the same learner without it. Compiling takes minutes."""

import shutil

import pytest
from torch._dynamo.utils import counters

from grpo.learner.learner import Learner
from tests.support.learning import assert_same_gradient, learner_spec, long_groups, random_groups
from tests.support.ranks import TRAIN, RankProcesses, compare, drift_apart, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")]


def test_compiled_layers_give_the_same_gradient(tiny):
    def gradients(**settings):
        learner = Learner(learner_spec(tiny(), train={"learning_rate": 0.0}, micro_batch_tokens=300, **settings))
        drift_apart(learner)
        return train(learner, [random_groups(0), long_groups(0, 1, 6, 100, 90)])[1]  # the second shares a prefix

    before = counters["stats"]["unique_graphs"]
    for ours, theirs in zip(gradients(compile=True), gradients(), strict=True):
        assert_same_gradient(ours, theirs)
    assert counters["stats"]["unique_graphs"] > before


def test_two_compiled_ranks_give_the_gradients_and_weights_of_one(tiny):
    with RankProcesses(2) as ranks:
        compare(ranks, 2, learner_spec(tiny(), train=TRAIN, compile=True), [random_groups(1, prompts=3, size=7)])
