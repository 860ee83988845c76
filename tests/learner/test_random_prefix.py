"""Random prefixes: the mean gradient over every possible cut is that of the whole samples."""

from collections import Counter
from itertools import product

import pytest
import torch
from pydantic import ValidationError

from grpo.config.algorithm import AlgorithmSettings
from grpo.learner import batch
from grpo.objective.random_prefix import draw_lengths, token_weights
from grpo.types import TrainingGroup, Trajectory
from tests.support.learning import assert_same_gradient, drifted_learner, learn, record_gradients, trajectory, turn

pytestmark = pytest.mark.quick
STILL = {"learning_rate": 0.0, "max_grad_norm": None}
SAMPLES = (trajectory([1, 7], [5, 6, 2, 5]), trajectory([1, 7], [5, 6, 6]), trajectory([1, 7], [2]))
# The first episode forks after its first turn. Both were sampled with top-k.
EPISODES = (
    Trajectory.from_turns(
        [turn([1, 7], [5, 6], kept=[(5, 9), (6, 9, 8)]), turn([1, 8], [2, 5], kept=[(2, 4), (5, 3)])]
    ),
    Trajectory.from_turns([turn([1, 7], [6], kept=[(6, 9)]), turn([1, 7, 6, 4], [5], kept=[(5, 2, 3)])]),
    Trajectory.from_turns([]),
)


@pytest.mark.parametrize(
    ("algorithm", "trajectories", "rewards", "least"),
    [
        ({"kl": {"beta": 1.0}}, SAMPLES, (1.0, 0.0, 0.3), 2),
        ({"aggregation": "token-mean", "entropy_bonus": 0.5}, SAMPLES, (1.0, None, 0.3), 2),
        ({"name": "dr_grpo", "kl": {"term": "exact-as-loss", "beta": 1.0}}, SAMPLES, (1.0, 0.0, 0.3), 2),
        ({}, EPISODES, (1.0, 0.0, None), 1),
    ],
)
def test_the_mean_over_all_cuts_is_the_whole_gradient(tiny, monkeypatch, algorithm, trajectories, rewards, least):
    groups, whole = [TrainingGroup(trajectories, rewards)], drifted_learner(tiny(), algorithm, STILL)
    learner = drifted_learner(tiny(), algorithm | {"random_prefix": {"min_tokens": least}}, STILL)
    expected, found, packed = record_gradients(whole), record_gradients(learner), []
    all_tokens = learn(whole, groups, 1)["tokens/packed"]
    for cut in product(*(range(min(least, each.length), each.length + 1) for each in trajectories)):
        monkeypatch.setattr(batch, "draw_lengths", lambda *_, cut=cut: list(cut))
        packed.append(learn(learner, groups, 1)["tokens/packed"])
    assert_same_gradient(torch.stack(found).mean(0), expected[0])
    assert (found[0] - expected[0]).norm() > 0.1 * expected[0].norm()
    assert packed[0] < packed[-1] == all_tokens


def test_cuts_are_uniform_and_follow_the_seed():
    drawn = draw_lengths([6] * 4000 + [2, 0], 3, (0, 1))
    assert drawn[-2:] == [2, 0]
    assert Counter(drawn[:-2]) == pytest.approx(dict.fromkeys([3, 4, 5, 6], 1000), rel=0.1)
    assert drawn == draw_lengths([6] * 4000 + [2, 0], 3, (0, 1)) != draw_lengths([6] * 4000 + [2, 0], 3, (0, 2))


def test_the_weights_by_hand():
    assert token_weights(torch.tensor([5, 2]), 3, 5).tolist() == [[1, 1, 1, 1.5, 3], [1] * 5]


@pytest.mark.parametrize(
    "setting",
    [
        {"name": "gspo"},
        {"name": "rloo"},
        {"kl": {"term": "exact"}},
        {"kl": {"level": "sequence"}},
        {"mismatch": {"correction": "mask", "level": "sequence"}},
    ],
)
def test_a_loss_that_reads_later_tokens_is_refused(setting):
    with pytest.raises(ValidationError, match="random_prefix would bias the gradient"):
        AlgorithmSettings.model_validate(setting | {"random_prefix": {"min_tokens": 4}})
