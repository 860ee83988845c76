"""Factories without an annotation, verl's batch form, and the texts that rewards return."""

import pytest

from rewards.records import RewardSetupError
from tests.support.scoring import reward_input, scores, totals


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("def f(by=3):\n  def g(completions, **kwargs): return [by * len(c) for c in completions]\n  return g", {}),
        ("def f(by, prompt='Rate it'): return lambda completion: by * len(completion)", {"by": 3}),
        ("def f(**options): return lambda completion: options['by'] * len(completion)", {"by": 3}),
        ("from functools import partial\ndef g(completion, by): return by * 2\ndef f(): return partial(g, by=3)", {}),
        ("def f():\n  async def g(solution_str, ground_truth): return ground_truth / 7\n  return g", {}),
    ],
)
def test_a_factory_needs_no_annotation(own, source, settings):
    assert totals(own(source, settings=settings), ["42"]) == [6]


@pytest.mark.parametrize("parameters", ["**kwargs", "completion=''"])
def test_a_reward_that_could_be_called_without_a_sample_is_not(own, parameters):
    source = f"calls = []\ndef f({parameters}):\n  calls.append(1)\n  return len(calls)"
    assert totals(own(source), ["42"]) == [1]


def test_a_factory_that_fails_does_so_at_the_start(own):
    with pytest.raises(RewardSetupError, match="no-such-file"):
        totals(own("def f():\n  words = open('no-such-file').read()\n  return lambda completion: 1"), ["42"])


def test_verls_batch_form_gets_a_list_for_each_field(own):
    source = """
def f(data_sources, solution_strs, ground_truths, extra_infos, bonus, level=None, **kwargs):
    assert (data_sources, solution_strs, ground_truths) == (["gsm8k", "default"], ["a", "b"], [42, 7])
    assert (extra_infos, level, kwargs) == ([{"index": 1, "num_turns": 2}, {"level": 3, "num_turns": 2}], None, {})
    return [{"score": bonus, "acc": True, "pred": "a"}, 0.5]
"""
    first = reward_input("a<s>", plain_completion="a", columns={"data_source": "gsm8k", "extra_info": {"index": 1}})
    results = scores(own(source, settings={"bonus": 2}), [first], [reward_input("b", answer=7)])
    assert [(r.total, r.extras, r.texts) for r in results] == [(2, {"f/acc": 1}, {"f/pred": "a"}), (0.5, {}, {})]
    assert totals(own("def f(a, b, c, d): return [len(b[0]) + c[0]]", form="verl_batch"), ["abc"]) == [45]


def test_in_verls_batch_form_a_fault_costs_one_sample(own):
    entry = own("def f(solution_strs, **kwargs): return [1 / len(text) for text in solution_strs]", form="verl")
    assert [(r.total, bool(r.failures)) for r in scores(entry, ["a", ""], ["ab"])] == [(1, 0), (0, 1), (0.5, 0)]


def test_texts_beside_a_score_are_kept_within_bounds(own):
    source = """
import numpy
def f(completions, log_extra):
    log_extra("seen", numpy.array(completions))
    return [{"score": 1, "steps": ["é", 2], "sizes": [1, 2]}, {"score": 0, **{n: "x" * 10**6 for n in range(99)}}]
"""
    first, second = scores(own(source), ["a", "b"])
    assert (first.texts, first.extras) == ({"f/seen": "a", "f/steps": '["é", 2]'}, {})
    assert (len(second.texts), len(second.texts["f/0"])) == (16, 10_000)
