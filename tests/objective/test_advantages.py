import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo.config.algorithm import AlgorithmSettings
from grpo.objective.advantages import advantages
from grpo.objective.kl import kl_in_reward
from tests.support import naive

pytestmark = pytest.mark.quick

BASELINES = ["group-mean", "leave-one-out"]


def of(rewards, **settings):
    mask = torch.tensor([[[reward is not None] for reward in rewards]])
    values = torch.tensor([[123.0 if reward is None else reward for reward in rewards]], dtype=torch.float64)
    zeros = torch.zeros(mask.shape, dtype=torch.float64)
    return advantages(AlgorithmSettings(**settings), values, zeros, mask).flatten().tolist()


def test_baselines_by_hand():
    assert of([1, 0, 0, 0], scale="none") == [0.75, -0.25, -0.25, -0.25]
    assert of([1, 0, 0, 0], scale="none", baseline="leave-one-out") == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    assert of([1, 0, 0, 0], scale="group") == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)


@given(
    rewards=st.lists(st.floats(-100, 100), min_size=2, max_size=9),
    baseline=st.sampled_from(BASELINES),
    scale=st.sampled_from(["group", "none"]),
)
def test_advantages_equal_the_naive_ones(rewards, baseline, scale):
    expected = naive.advantages(rewards, baseline, scale)
    assert of(rewards, baseline=baseline, scale=scale) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [None, *[0.7] * 7], [1e9 + 0.1] * 7])
def test_equal_rewards_give_advantages_of_exactly_zero(rewards, baseline):
    assert of(rewards, baseline=baseline, scale="group") == [0.0] * len(rewards)


def test_rounding_residue_is_not_scaled_up():
    assert of([0.1 + 0.2, 0.3], scale="group") == pytest.approx([0, 0], abs=1e-9)


@pytest.mark.parametrize("baseline", BASELINES)
def test_an_unscored_sample_is_left_out(baseline):
    first, last = of([1, 0], baseline=baseline)
    assert of([1, None, 0], baseline=baseline) == [first, 0, last]
    assert of([None, 1, None], baseline=baseline) == [0, 0, 0]
    assert of([None, None], baseline=baseline) == [0, 0]


def test_k1_is_summed_into_the_reward_before_the_baseline_and_carries_no_gradient():
    settings = AlgorithmSettings(scale="none", kl={"term": "k1-in-reward", "beta": 0.5, "enters": "before-baseline"})
    old = torch.tensor([[[-1.0, -1.0], [-2.0, -9.0]]], requires_grad=True)
    reference = torch.tensor([[[-2.0, -3.0], [-1.0, -0.0]]])
    mask = torch.tensor([[[True, True], [True, False]]])
    penalties = 0.5 * kl_in_reward(settings.kl, old, reference, None, mask)
    result = advantages(settings, torch.tensor([[1.0, 0.0]]), penalties, mask)
    # The rewards become 1 − 0.5·3 = −0.5 and 0 + 0.5·1 = 0.5.
    assert result.tolist() == [[[-0.5, -0.5], [0.5, 0.0]]]
    assert not result.requires_grad


def test_batch_scaling_divides_every_group_by_one_deviation():
    rewards, mask = torch.tensor([[0.0, 2.0], [4.0, 10.0]]), torch.ones(2, 2, 1, dtype=torch.bool)
    result = advantages(AlgorithmSettings(scale="batch"), rewards, torch.zeros(2, 2, 1), mask)
    assert (result.flatten() * (56 / 3) ** 0.5).tolist() == pytest.approx([-1, 1, -3, 3])


def test_a_penalty_after_the_scaling_is_neither_centred_nor_scaled():
    settings = AlgorithmSettings(kl={"term": "k1-in-reward", "enters": "after-scaling"})
    penalties, mask = torch.tensor([[[0.25], [0.5]]]), torch.ones(1, 2, 1, dtype=torch.bool)
    assert advantages(settings, torch.tensor([[1.0, 1.0]]), penalties, mask).flatten().tolist() == [-0.25, -0.5]


def test_token_penalties_that_cancel_in_total_are_not_scaled_up():
    settings = AlgorithmSettings(kl={"term": "k1-in-reward", "level": "token", "enters": "before-baseline"})
    penalties, mask = torch.tensor([[[0.0, 0.3], [0.0, -0.3]]]), torch.ones(1, 2, 2, dtype=torch.bool)
    assert advantages(settings, torch.ones(1, 2), penalties, mask).abs().max() == pytest.approx(0.5**0.5, rel=1e-4)
