import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.config.training import LearnerSettings
from grpo.learner.packing import build_pack, token_budget
from grpo.types import Trajectory
from tests.support.learning import from_turns, long_groups, plan_packs, random_episodes, random_groups

pytestmark = pytest.mark.quick


def flat(seed):
    trajectories = [t for group in random_groups(seed, prompts=4, size=3) for t in group.trajectories]
    return trajectories, [range(i, i + 3) for i in range(0, 12, 3)]


def prefixes(trajectories):
    return {tuple(t.token_ids[:end].tolist()) for t in trajectories for end in range(1, len(t.token_ids))}


@given(seed=st.integers())
def test_each_distinct_prefix_is_one_token_that_sees_just_that_prefix(seed):
    trajectories, _ = flat(seed)
    pack = build_pack(trajectories, range(12))
    seen = [tuple(pack.token_ids[row].tolist()) for row in pack.visibility("cpu")]
    assert sorted(seen) == sorted(prefixes(trajectories))
    assert pack.positions.tolist() == [len(prefix) - 1 for prefix in seen]


@given(seed=st.integers(), budget=st.integers(1, 80))
def test_packs_keep_to_the_budget_and_divide_a_group_only_if_it_cannot_fit(seed, budget):
    trajectories, groups = flat(seed)
    packs = plan_packs(trajectories, groups, budget)
    assert sorted(member for pack in packs for member in pack.members) == list(range(12))
    assert all(len(pack.token_ids) <= budget or len(pack.members) == 1 for pack in packs)
    for group in groups:
        if len(prefixes([trajectories[member] for member in group])) <= budget:
            assert any(set(group) <= set(pack.members) for pack in packs)


@given(seed=st.integers(), budget=st.integers(1, 200))
def test_a_tree_of_episodes_holds_each_prefix_of_their_turns_once_and_keeps_to_the_budget(seed, budget):
    groups = random_episodes(seed, lost=0)
    episodes = [turns for group in groups for turns in group.trajectories]
    trajectories = [each for group in from_turns(groups) for each in group.trajectories]
    packs = plan_packs(trajectories, [range(first, first + 4) for first in (0, 4, 8)], budget)
    assert sorted(member for pack in packs for member in pack.members) == list(range(12))
    for pack in packs:
        turns = [turn for member in pack.members for turn in episodes[member]]
        sequences = [(*turn.context.tolist(), *turn.sample.token_ids.tolist()) for turn in turns]
        seen = [tuple(pack.token_ids[row].tolist()) for row in pack.visibility("cpu")]
        assert sorted(seen) == sorted({tokens[:end] for tokens in sequences for end in range(1, len(tokens))})
        assert len(seen) <= budget or len(pack.members) == 1


@given(seed=st.integers(), ranks=st.integers(2, 8), budget=st.integers(400, 3000))
def test_ranks_are_given_similar_numbers_of_tokens(seed, ranks, budget):
    trajectories = [t for group in long_groups(seed, 12, 8, 30, 90) for t in group.trajectories]
    groups = [range(first, first + 8) for first in range(0, 96, 8)]
    packs = plan_packs(trajectories, groups, budget, ranks)
    assert sorted(member for pack in packs for member in pack.members) == list(range(96))
    sizes = [len(pack.token_ids) for pack in packs]
    assert max(sizes) <= budget
    waited = sum(max(sizes[first : first + ranks]) for first in range(0, len(sizes), ranks))
    assert waited <= 1.35 * sum(sizes) / ranks


@settings(max_examples=20)
@given(seed=st.integers())
def test_long_episodes_are_packed_wherever_they_part_and_wherever_their_prefix_ends(seed):
    """They part beyond the first stretch that is compared too, and every other token is the environment's."""
    rng = random.Random(seed)
    trunk = rng.choices(range(4), k=1000)
    sequences = [trunk[: rng.choice([255, 256, 257, 768, 999])] + rng.choices(range(4), k=5) for _ in range(5)]
    trajectories = []
    for tokens in sequences:
        cut, positions = rng.randrange(len(tokens)), [*range(len(tokens) - 1, 0, -2)][::-1]
        trajectories.append(Trajectory(tokens[cut:], positions, [0.0] * len(positions), prefix=tokens[:cut]))
    pack = build_pack(trajectories, range(5))
    assert pack.members == sorted(range(5), key=lambda member: sequences[member][:-1])
    trie = {}
    for tokens in sequences:
        node = 0
        for token in tokens[:-1]:
            node = trie.setdefault((node, token), len(trie) + 1)
    assert len(pack.token_ids) == len(trie)
    sampled = [(sequences[m], p) for m in pack.members for p in trajectories[m].sampled_positions]
    assert pack.choices.tolist() == [tokens[p] for tokens, p in sampled]
    assert pack.token_ids[pack.predictors].tolist() == [tokens[p - 1] for tokens, p in sampled]
    assert pack.positions[pack.predictors].tolist() == [p - 1 for _, p in sampled]


@pytest.mark.parametrize(
    ("shape", "turns", "settings", "expected"),
    [
        ((1024, 28), 1, {}, 16384),  # Qwen3-0.6B keeps 1.75 GiB
        ((1536, 28), 1, {}, 8192),
        ((3584, 28), 1, {}, 4096),
        ((8192, 80), 1, {}, 4096),
        ((8192, 80), 3, {}, 8192),
        (None, 1, {}, 4096),
        ((1024, 28), 1, {"activation_checkpointing": False}, 4096),
        ((1024, 28), 3, {"micro_batch_tokens": 100}, 100),
    ],
)
def test_on_a_gpu_a_small_model_gets_longer_passes(shape, turns, settings, expected):
    model = shape and SimpleNamespace(hidden_size=shape[0], num_hidden_layers=shape[1])
    assert token_budget(LearnerSettings(**settings), "cuda", 160, turns, model) == expected


@pytest.mark.parametrize(
    ("shape", "group_tokens", "turns", "expected"),
    [
        ((576, 30), 160, 1, 1536),  # SmolLM2-135M
        ((2048, 16), 160, 1, 1024),
        ((3584, 28), 160, 1, 512),
        (None, 160, 1, 512),
        (None, 600, 1, 900),
        (None, 9000, 1, 1536),
        ((576, 30), 160, 2, 4096),
    ],
)
def test_on_a_cpu_a_small_model_or_a_long_group_gets_longer_passes(shape, group_tokens, turns, expected):
    model = shape and SimpleNamespace(hidden_size=shape[0], num_hidden_layers=shape[1])
    assert token_budget(LearnerSettings(), "cpu", group_tokens, turns, model) == expected
