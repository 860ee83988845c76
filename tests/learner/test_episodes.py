"""Episodes of several turns, against enumeration and against the naive loss, which gives each turn its own pass."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.types import TrainingGroup, Trajectory
from tests.support import naive
from tests.support.learning import (
    MAX_NEW_TOKENS,
    assert_same_gradient,
    drifted_learner,
    from_turns,
    learn,
    load,
    make_learner,
    naive_models,
    random_episodes,
    random_groups,
    record_gradients,
    record_weights,
    turn,
)

PROMPT, TEMPERATURE, BETA = (1, 7), 0.8, 0.5
ANSWER, WARMER, COLDER = 20, 21, 22
LOST = TrainingGroup((Trajectory.from_turns([]),) * 4, (None,) * 4)


class Game:
    """The policy thinks for a token and guesses. It is told how near it is, and guesses again.

    Top-k leaves two tokens at each choice, which makes eight episodes. Where the template drops the thought, the second
    turn does not extend the first. If it drops only even ones, episodes with and without a fork meet in a group.
    """

    def __init__(self, folders, drops_thought):
        self.model, reference = map(load, folders)
        self.models = naive.memoised(self.model), naive.memoised(reference.requires_grad_(False))
        self.episodes = []  # each is its turns, its reward and its three choices
        for first in self.choices(PROMPT):
            thought = first[0][0]
            for second in self.choices((*PROMPT, thought)):
                guess = second[0][0]
                history = (guess,) if drops_thought(thought) else (thought, guess)
                context = (*PROMPT, *history, *((WARMER,) if guess == max(second[0]) else (COLDER, COLDER)), ANSWER)
                for third in self.choices(context):
                    turns = [self.turn(PROMPT, first, second), self.turn(context, third)]
                    self.episodes.append((turns, (3 * guess + third[0][0]) % 7 / 6, (first, second, third)))

    def choices(self, context):
        """The kept tokens, and their log-probs under the policy and the reference, with the chosen token first."""
        ours, theirs = (naive.distributions(model, context, TEMPERATURE)[-1] for model in self.models)
        top = ours.topk(2).indices
        return [(kept.tolist(), ours[kept].log_softmax(0), theirs[kept].log_softmax(0)) for kept in (top, top.flip(0))]

    @staticmethod
    def turn(context, *choices):
        kept, logprobs = [kept for kept, _, _ in choices], [ours[0].item() for _, ours, _ in choices]
        return turn(context, [tokens[0] for tokens in kept], logprobs, kept)

    def chances(self):
        return [sum(ours[0] for _, ours, _ in choices).exp() for _, _, choices in self.episodes]

    def gradient(self, term):
        """Of β times the term's penalty in docs/kl.md, minus the expected reward."""
        total = 0
        for chance, (_, reward, choices) in zip(self.chances(), self.episodes, strict=True):
            total = total - chance * reward
            for _, ours, theirs in choices:
                if term == "k1-in-reward":  # the reverse KL of whole episodes
                    total = total + BETA * chance * (ours[0] - theirs[0])
                if term == "k3-as-loss":  # the forward KL at each choice, whose chance of being reached is constant
                    total = total + BETA * chance.detach() * (theirs.exp() * (theirs - ours)).sum()
        gradients = torch.autograd.grad(total, list(self.model.parameters()), retain_graph=True)
        return torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize("term", ["none", "k3-as-loss", "k1-in-reward"])
@pytest.mark.parametrize(
    ("drops_thought", "forks"),
    [(lambda _: False, {0}), (lambda _: True, {1}), (lambda thought: thought % 2 == 0, {0, 1})],
    ids=["extends", "forks", "both"],
)
def test_the_expected_gradient_of_a_two_turn_game_is_the_exact_one(tiny, term, drops_thought, forks):
    """Every group of two is learned from, and weighted by its probability."""
    folders = tiny("llama"), tiny("llama", initializer_range=0.1)
    game = Game(folders, drops_thought)
    rows = [(Trajectory.from_turns(turns), reward) for turns, reward, _ in game.episodes]
    chances = [chance.item() for chance in game.chances()]
    assert sum(chances) == pytest.approx(1)
    assert {len(trajectory.forks) for trajectory, _ in rows} == forks
    algorithm = {"baseline": "leave-one-out", "scale": "none", "aggregation": "constant"}
    algorithm["kl"] = {"term": term, "beta": BETA}
    train = {"learning_rate": 0.0, "max_grad_norm": None}
    learner = make_learner(folders[0], algorithm, train, TEMPERATURE, reference=folders[1])
    seen, expected = record_gradients(learner), 0
    for a, b in itertools.combinations_with_replacement(range(len(rows)), 2):
        metrics = learn(learner, [TrainingGroup(*zip(rows[a], rows[b], strict=True))], 1)
        assert metrics["sync/logprob_gap"] < 1e-5
        expected += chances[a] * chances[b] * (1 if a == b else 2) * seen.pop()
    exact = game.gradient(term)
    assert_same_gradient(MAX_NEW_TOKENS * expected, exact)
    for other in {"none", "k3-as-loss", "k1-in-reward"} - {term}:
        assert (game.gradient(other) - exact).norm() > 0.05 * exact.norm()


@pytest.mark.parametrize(
    "algorithm",
    [
        {"aggregation": "token-mean", "entropy_bonus": 0.1},
        {"aggregation": "sample-mean", "surrogate": "sequence-ratio", "kl": {"term": "none"}},
        {"aggregation": "constant", "kl": {"term": "k2-as-loss", "level": "sequence", "beta": 0.3}},
        {"kl": {"term": "k1-in-reward", "beta": 0.3}, "mismatch": {"correction": "truncate", "level": "sequence"}},
        {"kl": {"term": "k1-in-reward", "level": "token", "beta": 0.3, "enters": "before-baseline"}, "scale": "batch"},
        {"kl": {"term": "exact", "beta": 0.3}},
    ],
    ids=str,
)
def test_every_update_on_episodes_is_the_naive_one_under_any_micro_batching(tiny, algorithm):
    """The second minibatch is off-policy, so its ratios are not 1."""
    train, models = {"minibatches": 2, "learning_rate": 1e-3, "max_grad_norm": None}, naive_models(tiny())
    for seed, options in enumerate([{"micro_batch_tokens": 1}, {"micro_batch_tokens": 40}, {}, {"prefix_tree": False}]):
        groups = random_episodes(seed, lost=0.4, top_k=seed % 2)
        learner = drifted_learner(tiny(), algorithm, train, logit_chunk_tokens=9, **options)
        seen, policies = record_gradients(learner), record_weights(learner)
        assert learn(learner, from_turns(groups), 1)["old_kl/max"] > 0.005
        for ours, policy, first in zip(seen, policies, [0, 1], strict=True):
            assert_same_gradient(ours, models.gradient(learner, groups, policy, slice(first, None, 2)))


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "mamba", "bloom", "qwen3_5_text"])
def test_forks_get_the_naive_gradient_with_and_without_a_tree(tiny, architecture):
    learner = drifted_learner(tiny(architecture), train={"max_grad_norm": None})
    assert (learner.models.no_packing_reason is None) == (architecture == "gpt2")
    groups, seen = random_episodes(1, prompts=1), record_gradients(learner)
    assert any(trajectory.forks for trajectory in from_turns(groups)[0].trajectories)
    expected = naive_models(tiny(architecture)).gradient(learner, groups)
    learn(learner, from_turns(groups), 1)
    assert_same_gradient(seen[0], expected)


@settings(max_examples=10)
@given(seed=st.integers(), budget=st.integers(1, 120), prefix_tree=st.booleans())
def test_logprobs_drift_and_sequence_kl_count_an_episode_once(tiny, seed, budget, prefix_tree):
    learner, models = drifted_learner(tiny(), micro_batch_tokens=budget, prefix_tree=prefix_tree), naive_models(tiny())
    groups = random_episodes(seed, prompts=2, lost=0.5)
    episodes = [turns for group in groups for turns in group.trajectories]
    trajectories = list(map(Trajectory.from_turns, episodes))
    for ours, turns in zip(learner.logprobs(trajectories), episodes, strict=True):
        assert ours == pytest.approx(naive.logprobs(models.old, turns).tolist() if turns else [], abs=5e-5)
    played = [naive.describe(turns, 0, (models.old, models.old, models.reference), 1.0) for turns in episodes if turns]
    kl = float(sum(episode.exact.sum() for episode in played))
    assert learner.drift(trajectories, 4, 1.0)["kl/per_sequence"] == pytest.approx(kl / len(played), rel=1e-3)
    k2 = float(sum((episode.old - episode.reference).sum() ** 2 / 2 for episode in played))
    assert learn(learner, from_turns(groups), 1)["kl/sequence_k2"] == pytest.approx(k2 / len(played), rel=1e-3)


@pytest.mark.parametrize(("prefix_tree", "read"), [(True, 3 + 2 + 1 + 4), (False, 2 * 7 + 5)])
def test_the_token_counts_by_hand(tiny, prefix_tree, read):
    """The first episode forks into branches that read 5 and 7 tokens. The second shares all but one of its 5."""
    forked = [turn([1, 7, 9], [10, 11, 2]), turn([1, 7, 9, 11, 2, 20], [12, 2])]
    merged = [turn([1, 7, 9], [10]), turn([1, 7, 9, 10, 21], [2])]
    group = TrainingGroup((forked, merged, []), (1.0, 0.0, None))
    metrics = learn(make_learner(tiny(), prefix_tree=prefix_tree), from_turns([group]), 1)
    assert (metrics["tokens/packed"], metrics["tokens/unpacked"]) == (read, 5 + 7 + 5)


def test_episodes_of_one_turn_are_learned_as_samples_are_to_the_bit(tiny):
    samples = random_groups(0)
    episodes = [
        TrainingGroup([[turn(*np.split(t.token_ids, [t.sampled_positions[0]]))] for t in g.trajectories], g.rewards)
        for g in samples
    ]
    learners = drifted_learner(tiny()), drifted_learner(tiny())
    seen = list(map(record_gradients, learners))
    assert learn(learners[0], samples, 1) == learn(learners[1], from_turns(episodes), 1)
    assert torch.equal(seen[0][0], seen[1][0])


@pytest.mark.parametrize("term", ["none", "k3-as-loss", "k1-in-reward"])
@pytest.mark.parametrize("prefix_tree", [True, False])
def test_episodes_that_were_lost_before_their_first_turn_change_nothing(tiny, term, prefix_tree):
    kl = {"term": term} | ({} if term == "none" else {"schedule": "adaptive", "target": 0.01})
    learners = [drifted_learner(tiny(), {"kl": kl, "scale": "batch"}, prefix_tree=prefix_tree) for _ in range(2)]
    seen, groups = list(map(record_gradients, learners)), from_turns(random_episodes(0, prompts=1))
    empty = learn(learners[0], [LOST, LOST], 1)
    assert (empty["updates"], empty["skipped"], empty["tokens/packed"]) == (0, 0, 0)
    assert learners[0].drift(LOST.trajectories, 4, 1.0)["kl/per_token"] == 0
    metrics = learn(learners[0], [LOST, *groups], 2)
    assert metrics == pytest.approx(learn(learners[1], groups, 2))
    assert empty.keys() == metrics.keys()
    assert_same_gradient(seen[0][0], seen[1][0])


@pytest.mark.quick
def test_turns_that_extend_each_other_hold_their_context_once():
    tokens = np.arange(10_000, dtype=np.int32)
    turns = [turn(tokens[:end], tokens[end : end + 10]) for end in range(9000, 10_000, 50)]
    trajectory = Trajectory.from_turns(turns)
    assert (len(trajectory.branches), trajectory.length) == (1, 200)
    assert np.shares_memory(trajectory.prefix, turns[-1].context)
    assert len(pickle.dumps(trajectory)) < 1.1 * tokens.nbytes
