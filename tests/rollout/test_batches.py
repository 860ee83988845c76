import itertools
import math
from statistics import fmean

import pytest

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import Source
from grpo.data.problems import Problem, TableLayout
from grpo.data.prompts import Prompt
from grpo.rollout.batches import compute_advantages, for_learner, replace_equal_groups, shaping_metrics
from grpo.rollout.evaluation import pass_at_k
from grpo.rollout.groups import GroupScorer, UnscoredGroups
from grpo.types import TrainingGroup
from rewards.scorer import Scorer
from rewards.settings import parse_reward
from rollout_workers.types import Sample
from tests.support.learning import learn, make_learner, record_gradients
from tests.support.tiny import END, EOS, make_tokenizer

AB = 4


def scored(*completions):
    samples = [Sample(ids, (0.0,) * len(ids), "stop" if ids[-1] in (EOS, END) else "length", 0) for ids in completions]
    layout = TableLayout("file", "row", (), Source(path="file"), ("exact_match",), None, None)
    with Scorer([parse_reward({"name": "exact_match"})]) as scorer:
        prompts = [Prompt(Problem(layout, 1, "p", "ab", {}), (1, 20))]
        return GroupScorer(scorer, [], make_tokenizer(), (EOS, END), 1).score(
            UnscoredGroups(prompts, [0], [samples]), 0
        )[0]


def test_the_sampled_ids_reach_the_learner_and_the_reward_sees_their_text():
    assert make_tokenizer().encode("ab", add_special_tokens=False) != [AB]
    group = scored((AB, EOS), (AB, END), (AB, 1))
    assert [rollout.text for rollout in group.rollouts] == ["ab", "ab", "ab<s>"]
    given = for_learner(AlgorithmSettings(), group, 2)
    assert [t.token_ids for t in given.trajectories] == [(1, 20, AB, EOS), (1, 20, AB, END), (1, 20, AB, 1)]
    assert given.rewards == (1, 1, 0)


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
