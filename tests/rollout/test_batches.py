import itertools
import math
import pickle
from statistics import fmean

import numpy as np
import pytest

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import Source
from grpo.data.layout import TableLayout
from grpo.data.problems import Problem
from grpo.data.prompts import Prompt
from grpo.rollout.batches import compute_advantages, for_learner, replace_equal_groups, shaping_metrics
from grpo.rollout.groups import Group, GroupScorer
from grpo.rollout.passing import pass_at_k
from grpo.types import TrainingGroup
from rewards.scorer import Scorer
from rewards.settings import parse_reward
from rollout_workers.types import Sample
from tests.support.learning import learn, make_learner, record_gradients
from tests.support.rollouts import rollout_of
from tests.support.tiny import END, EOS, make_tokenizer

AB = 4


def scored(*completions, reward=None, tokenizer=None, control=None):
    samples = [Sample(ids, (0.0,) * len(ids), "stop" if ids[-1] in (EOS, END) else "length", 0) for ids in completions]
    reward = parse_reward(reward or {"name": "exact_match"})
    layout = TableLayout("file", "row", (), Source(path="file"), (reward.title,), None, None)
    with Scorer([reward]) as scorer:
        prompt = Prompt(Problem(layout, 1, "p", "ab", {}), (1, 20))
        group = Group(prompt, [rollout_of(sample, context=(1, 20)) for sample in samples])
        GroupScorer(scorer, tokenizer or make_tokenizer(), (EOS, END), 1).score([group], 0, control)
    return group


def test_the_sampled_ids_reach_the_learner_and_the_reward_sees_their_text():
    assert make_tokenizer().encode("ab", add_special_tokens=False) != [AB]
    group = scored((AB, EOS), (AB, END), (AB, 1))
    assert [rollout.text for rollout in group.rollouts] == ["ab", "ab", "ab<s>"]
    given = for_learner(AlgorithmSettings(), group, 2)
    assert [tuple(t.token_ids) for t in given.trajectories] == [(1, 20, AB, EOS), (1, 20, AB, END), (1, 20, AB, 1)]
    assert given.rewards == (1, 1, 0)


@pytest.mark.parametrize(
    ("function", "seen", "decodes"),
    [
        ("lambda completion: said(completion)", ["ab", "ab<s>"], 2),
        ("lambda completion_ids: said(completion_ids)", [(AB, EOS), (AB, 1)], 2),
        ("lambda **fields: said(fields['completion_ids'])", [(AB, EOS), (AB, 1)], 2),
        ("lambda completions: list(map(said, completions))", ["ab", "ab"], 4),
        ("lambda completions, **more: list(map(said, more['completion_ids']))", [[AB, EOS], [AB, 1]], 4),
        ("lambda solution_str, **more: said(solution_str)", ["ab", "ab"], 4),
        ("lambda queries, prompts, labels: [said(queries[0])]", ["<s>pab</s>", "<s>pab<s>"], 4),
    ],
)
def test_a_sample_is_decoded_again_only_for_a_reward_that_reads_another_text(tmp_path, function, seen, decodes):
    (tmp_path / "own.py").write_text(f"said = lambda value: {{'score': 0, 'saw': repr(value)}}\nf = {function}")
    tokenizer, calls = make_tokenizer(), []
    decode = tokenizer.decode
    tokenizer.decode = lambda ids, **options: calls.append(ids) or decode(ids, **options)
    group = scored((AB, EOS), (AB, 1), reward={"function": f"{tmp_path}/own.py:f"}, tokenizer=tokenizer)
    assert [rollout.score.texts["f/saw"] for rollout in group.rollouts] == list(map(repr, seen))
    assert len(calls) == 1 + decodes  # the prompt too


def test_a_group_travels_as_arrays_that_are_not_copied_with_its_prompt_once():
    ids = np.arange(10_000)
    samples = [Sample(ids, -ids, "length", 0, [(token, 7) for token in range(10_000)]) for _ in range(4)]
    prompt = np.arange(5_000, dtype=np.int32)
    sent = Group(None, [rollout_of(sample, context=prompt) for sample in samples]).trajectories()
    buffers = []
    pickled = pickle.dumps(sent, protocol=5, buffer_callback=buffers.append)  # as Ray does
    assert len(pickled) < 2_000
    assert sum(buffer.raw().nbytes for buffer in buffers) == 4 * (5_000 + 4 * 10_000 * (2 + 3))
    received = pickle.loads(pickled, buffers=buffers)[3]
    assert np.shares_memory(received.rest, samples[3].token_ids)
    assert received.token_ids.tolist() == [*range(5_000), *range(10_000)]


@pytest.mark.parametrize("stop", [EOS, END])
def test_a_stop_token_is_trained_on_even_when_it_is_the_pad_token(tiny, stop):
    learner = make_learner(tiny(pad_token_id=stop), train={"learning_rate": 1e-3})
    group = for_learner(AlgorithmSettings(), scored((AB, stop), (AB, 9)), 2)  # only the last token tells them apart
    before, seen = learner.logprobs(group.trajectories), record_gradients(learner)
    learn(learner, [group], 1)
    assert seen[0].norm() > 0.1
    assert learner.logprobs(group.trajectories)[0][1] > before[0][1] + 0.1


def test_overlong_samples_are_penalised_softly_or_masked():
    group = scored((AB, EOS), (*[9] * 7, EOS), (*[9] * 8, EOS), (*[9] * 9, EOS), (9,) * 10)
    dapo, masking = AlgorithmSettings(name="dapo"), AlgorithmSettings(overlong={"mask_truncated": True})
    assert for_learner(dapo, group, 10).rewards == (1, 0, -0.25, -0.5, -0.5)
    assert shaping_metrics(dapo, [group], [], 10)["overlong/penalty"] == 1.25 / 5
    assert for_learner(masking, group, 10).rewards == (1, 0, 0, 0, None)


@pytest.mark.parametrize(
    ("name", "supply", "asked", "kept"),
    [
        ("grpo", "=!=", [(3, 0)], "=!="),
        ("dapo", "!!!", [(3, 0)], "!!!"),
        ("dapo", "=!==!!", [(3, 0), (2, 1), (1, 2)], "!!!"),
        ("dapo", "=!=!===", [(3, 0), (2, 1), (1, 2), (1, 3)], "!!="),
    ],
)
def test_dynamic_sampling_replaces_equal_groups_a_bounded_number_of_times(name, supply, asked, kept):
    kinds = {"=": scored((9, EOS), (9,) * 10), "!": scored((AB, EOS), (9, EOS))}  # length alone is no difference
    coming, calls = iter(supply), []

    def roll_out(count, retry):
        calls.append((count, retry))
        return [kinds[next(coming)] for _ in range(count)]

    groups, replaced = replace_equal_groups(AlgorithmSettings(name=name), roll_out(3, 0), roll_out)
    assert calls == asked
    assert groups == [kinds[kind] for kind in kept]
    assert replaced == [kinds["="]] * (len(supply) - 3)


def test_dynamic_sampling_and_the_share_of_idle_groups_look_at_the_advantages():
    settings = AlgorithmSettings(name="dapo", advantage=lambda rewards: rewards)
    wrong, right = scored((9, EOS), (9, EOS)), scored((AB, EOS), (AB, EOS))
    assert replace_equal_groups(settings, [wrong, right], lambda count, retry: [right]) == ([right, right], [wrong])
    metrics = shaping_metrics(settings, [wrong, right], [], 10)
    assert (metrics["groups/equal_fraction"], metrics["groups/zero_advantage_fraction"]) == (1, 0.5)


def test_each_group_gets_its_own_greedy_sample_whose_random_reward_is_independent():
    reward = parse_reward({"name": "exact_match"})
    layout = TableLayout("file", "row", (), Source(path="file"), (reward.title,), None, None)
    prompt = Prompt(Problem(layout, 1, "p", "ab", {}), (1, 20))
    right, wrong = (Sample((token, EOS), (0.0, 0.0), "stop", 0) for token in (AB, 9))
    real, random = (
        [Group(prompt, [rollout_of(right)], 10 * n, greedy=rollout_of((wrong, right)[n % 2])) for n in range(100)]
        for _ in range(2)
    )
    remax = AlgorithmSettings(name="remax")
    with Scorer([reward]) as scorer:
        score = GroupScorer(scorer, make_tokenizer(), (EOS,), 1).score
        score(real, 0)
        score(random, 0, "random")
    assert compute_advantages(remax, [for_learner(remax, group, 2) for group in real]).tolist() == [[1], [0]] * 50
    assert shaping_metrics(remax, real, [], 2) == {"groups/zero_advantage_fraction": 0.5}  # one sample equals none
    assert shaping_metrics(remax, random, [], 2)["groups/zero_advantage_fraction"] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize(("control", "weights"), [(None, {"exact_match": 3}), ("random", {"control": 1})])
def test_separate_rewards_are_those_of_the_total_so_a_control_stays_blind(control, weights):
    group = scored((AB, EOS), (9, EOS), reward={"name": "exact_match", "weight": 3.0}, control=control)
    given = for_learner(AlgorithmSettings(name="gdpo"), group, 2)
    ((label, (weight, values)),) = given.parts.items()
    assert ({label: weight}, tuple(weight * value for value in values)) == (weights, given.rewards)


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_subsets_and_is_unbiased(k):
    n, p = 5, 0.3
    for passed in range(n + 1):
        outcomes = [True] * passed + [False] * (n - passed)
        assert pass_at_k(n, passed, k) == pytest.approx(fmean(map(any, itertools.combinations(outcomes, k))))
    mean = sum(math.comb(n, c) * p**c * (1 - p) ** (n - c) * pass_at_k(n, c, k) for c in range(n + 1))
    assert mean == pytest.approx(1 - (1 - p) ** k)


def test_advantages_are_computed_for_each_sample_and_leave_out_the_unscored():
    groups = [TrainingGroup((), (1.0, 0.0, None, 0.5)), TrainingGroup((), (0.3, 0.3, 0.3, 0.3))]
    rloo = compute_advantages(AlgorithmSettings(name="rloo"), groups)
    assert rloo.tolist() == [pytest.approx([1 - 0.25, 0 - 0.75, 0, 0.5 - 0.5]), [0, 0, 0, 0]]
    assert compute_advantages(AlgorithmSettings(), groups)[0].tolist() == pytest.approx([1, -1, 0, 0], abs=1e-5)
