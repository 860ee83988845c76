"""Control arms are trained on a reward that is blind to the answer, and evaluated on the real one."""

import contextlib
import json
from statistics import fmean

import pytest
import yaml

from grpo.config.loading import load_config
from grpo.experiments.ablation.command import run_ablation
from rewards.controls import under_control
from rewards.records import RewardInput, Score
from tests.support.runs import needs_vllm, read_jsonl, tiny_config


def by_title(*rewards):
    return {reward.title: reward for reward in load_config("quickstart", rewards=list(rewards)).rewards}


def blind(control, settings, completion, finished=True, real=0.0, seed=0):
    sample = RewardInput(completion, (), finished, "q", "12", {}, completion, "q", "", "", tuple(settings), seed)
    return under_control(control, settings, sample, Score(real, dict.fromkeys(settings, real))).total


def test_the_random_reward_is_a_fair_coin_that_depends_on_the_seed_alone():
    math = by_title("math")
    right, wrong = (
        [blind("random", math, text, real=r, seed=n) for n in range(400)] for text, r in (("12", 1), ("", 0))
    )
    assert right == wrong
    assert set(right) == {0, 1}
    assert 0.42 < fmean(right) < 0.58


@pytest.mark.parametrize(
    ("reward", "completion", "finished", "expected"),
    [
        ("math", "5 + 7 = 12", True, 1),
        ("math", "5 + 7 = 99", True, 1),
        ("math", "5 + 7 = 1", False, 0),
        ("math", "I cannot say.", True, 0),
        ({"name": "math", "require_box": True, "weight": 2}, "\\boxed{3}", True, 2),
        ({"name": "math", "require_box": True}, "3", True, 0),
        ("multiple_choice", "Answer: C", True, 1),
        ("multiple_choice", "none of them", True, 0),
        ({"name": "regex", "pattern": "<a>(.*)</a>", "compare": True}, "<a>3</a>", True, 1),
        ({"name": "regex", "pattern": "<a>(.*)</a>", "compare": True}, "3", True, 0),
        ("mine.py:judge", "anything", True, 1),
        ("mine.py:judge", " ", True, 0),
    ],
)
def test_the_format_reward_pays_a_finished_answer_be_it_right_or_wrong(reward, completion, finished, expected):
    assert [blind("format", by_title(reward), completion, finished, real) for real in (0.0, 1.0)] == [expected] * 2


def test_the_format_reward_keeps_the_rewards_that_never_see_the_answer():
    rewards = by_title("math", {"name": "format", "weight": 0.5}, {"name": "regex", "pattern": "(.)", "compare": True})
    assert [blind("format", rewards, "7", real=real) for real in (0.0, 1.0)] == [2, 2.5]


@needs_vllm
@pytest.mark.slow
def test_an_ablation_with_controls(tiny, tmp_path, warm_processes):
    base = tiny_config(tiny(), tmp_path) | {"output_dir": None}
    spec = {"base": base, "overrides": {"train.passes": 0.6}, "controls": ["random", "format"], "seeds": [0]}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec | {"output_dir": "out", "parallel": 1}))
    with contextlib.chdir(tmp_path):
        assert run_ablation("spec.yaml", [], False, False, False)[1]
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert [(run["arm"], run["status"], run["steps"]) for run in summary["runs"]] == [
        (arm, "finished", 2) for arm in ("base", "random", "format")
    ]

    def samples(arm, name):
        return read_jsonl(tmp_path / "out" / "runs" / arm / "seed-0" / "samples" / f"{name}.jsonl")

    real, random, formal = (samples(arm, "step-000001") for arm in ("base", "random", "format"))
    assert [row["reward"] for row in real] == [row["rewards"]["digits"] for row in random]
    assert {row["reward"] for row in random} == {0, 1}
    expected = [row["finish_reason"] == "stop" and bool(row["completion"].strip()) for row in formal]
    assert [row["reward"] for row in formal] == expected
    for row in samples("random", "eval-000002") + samples("format", "eval-000002"):
        assert row["reward"] == sum(map(str.isdigit, row["completion"])) / 6
    assert samples("random", "step-000002") != samples("base", "step-000002")
