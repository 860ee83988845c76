"""Which reward decides whether a sample passes, and which samples count."""

import pytest

from grpo.commands.check import run_check
from grpo.config.loading import load_config
from grpo.rollout.evaluation import _measure, write_pass_rates
from grpo.rollout.groups import Group
from grpo.runs.secrets import Secrets
from rewards.records import Score
from rollout_workers.types import Sample
from tests.support.rollouts import rollout_of
from tests.support.runs import plan_for, read_jsonl, write_jsonl

pytestmark = pytest.mark.quick
OWN = """
def tidy(completion): return 1
def right(completion, answer): return 0
def leaks(completion, answer): return 1
def theirs(completions, solution, **kwargs): return [0] * len(completions)
def anything(completions, **kwargs): return [1] * len(completions)
def other(completions, **kwargs): return [0] * len(completions)
"""
JUDGE = {"name": "judge", "url": "http://127.0.0.1:1", "model": "m", "rubric": "r"}


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    rows = [{"prompt": f"{n} + 1 =", "answer": n + 1, "solution": "add one"} for n in range(4)]
    data = {"train": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "eval_fraction": 0.5}
    return {"model": {"name": str(tiny())}, "data": data, "rollout": {"max_new_tokens": 4, "engine": "transformers"}}


def groups_of(plan, *scores):
    sample = Sample((5,), (0.0,), "stop", 0)
    prompts = zip(plan.held_out[0].prompts, scores, strict=False)
    return [Group(prompt, [rollout_of(sample, score) for score in group]) for prompt, group in prompts]


@pytest.mark.parametrize(
    ("rewards", "deciding"),
    [
        (["repetition"], ["repetition"]),
        (["repetition", "math", "own.py:tidy"], ["math"]),
        (["own.py:anything", "own.py:right"], ["right"]),
        (["own.py:anything", "own.py:theirs"], ["theirs"]),
        ([{"function": "own.py:leaks", "weight": -1}, {"name": "math", "weight": 0}], ["math"]),
        (["own.py:leaks", "math"], ["leaks", "math"]),
        ([JUDGE | {"show": ["answer"]}, "math"], ["math"]),
        (["repetition", JUDGE], ["judge"]),
        (["own.py:anything", "own.py:other"], ["anything", "other"]),
        (["repetition", "format", {"function": "own.py:tidy", "weight": -1}], []),
    ],
)
def test_a_sample_passes_only_by_the_rewards_that_can_tell(config, rewards, deciding, notes):
    plan = plan_for(config | {"rewards": rewards})
    labels = [reward.title for reward in plan.config.rewards]

    def rate(*unpaid):
        score = Score(1.0, {label: float(label not in unpaid) for label in labels})
        return _measure(plan.config.eval, {}, groups_of(plan, [score])).get("pass@1")

    assert [label for label in labels if rate(label) == 0] == deciding
    assert rate() == (1 if deciding else None)
    assert any("Set eval.pass_reward" in note for note in notes) == (len(deciding) != 1)


@pytest.mark.parametrize(("first", "passes"), [("format", 0), ("own.py:leaks", 1)])
def test_no_score_is_no_pass_unless_another_reward_has_compared_with_the_gold(config, first, passes):
    plan = plan_for(config | {"rewards": [first, "own.py:right" if passes else "own.py:other"]})
    score = Score(1.0, dict(zip(plan.code.scorer.settings, (1.0, None), strict=True)))
    assert _measure(plan.config.eval, {}, groups_of(plan, [score]))["pass@1"] == passes


def test_the_user_may_choose_and_the_choice_is_named(config):
    for overrides, label in (([], "math"), (["eval.pass_reward=repetition"], "repetition")):
        lines, _ = run_check(load_config(config | {"rewards": ["repetition", "math"]}, overrides))
        assert f"pass@k: a sample passes if it gets at least 1 from {label}." in lines


def test_only_what_a_sample_cannot_have_caused_is_left_out(config, tmp_path):
    plan = plan_for(config | {"rewards": ["math"], "eval": {"samples": 4, "pass_at": [2]}})
    right, wrong, none = (Score(value, {"math": value}) for value in (1.0, 0.0, None))
    broke = Score(None, {"math": None}, failures={"math": "raised"})
    outage = Score(None, {"math": None}, failures={"math": "status 503"}, excused=frozenset(["math"]))
    groups = groups_of(plan, [right, wrong, outage, outage], [right, right, none, broke])
    found = _measure(plan.config.eval, {}, groups)
    assert [found[f"pass{key}"] for key in ("@1", "@2", "@4", "/unscored")] == pytest.approx(
        [0.5, (1 + 5 / 6) / 2, 1, 2]
    )
    groups = groups_of(plan, [right, outage, outage, outage], [outage] * 4)
    found = _measure(plan.config.eval, {}, groups)
    assert [found[f"pass{key}"] for key in ("@1", "@2", "/unscored")] == [1, None, 7]
    write_pass_rates(tmp_path / "rates.jsonl", groups, plan.config.eval, Secrets())
    assert [row["pass_rate"] for row in read_jsonl(tmp_path / "rates.jsonl")] == [1, None]
