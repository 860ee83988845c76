"""`grpo score` on files of saved completions."""

import json
import re

import pytest

from grpo.commands.score import run_score
from grpo.config.loading import load_config
from grpo.errors import InputError
from tests.support.runs import SHARED_DATA, command, read_jsonl, write_jsonl


def test_score_reports_bad_rows_and_goes_on(tmp_path):
    (tmp_path / "f.py").write_text("def f(completion):\n    print('noise')\n    return 1 / len(completion)")
    rows = [("42", 42), ("42", "N/A"), (None, 1), ("", 1), ([{"role": "assistant", "content": "1"}], 1)]
    write_jsonl(tmp_path / "saved.jsonl", [{"completion": text, "Solution": gold} for text, gold in rows])
    overrides = ["rewards.0.workers=1", "rewards.1.function=f.py:f", "model.name=./no"]
    # In a process of its own, where what the reward prints could reach stdout.
    done = command("score", "quickstart", "saved.jsonl", *overrides, cwd=tmp_path)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, [result["reward"] for result in results]) == (0, [1.5, None, None, 0, 2])
    assert ["error" in result for result in results] == [False, True, True, True, False]
    assert re.findall(r"^note: saved.jsonl, line (\d)", done.stderr, re.M) == ["2", "3", "4"]


def test_score_needs_to_know_a_rows_source_in_a_mix(tmp_path):
    mix = "data.train=[{path: sums.csv, rewards: [math]}, {path: quiz.csv, rewards: [multiple_choice]}]"
    config = load_config("quickstart", [mix], rewards=["math", "multiple_choice"])
    rows = [{"completion": "\\boxed{B}", "answer": "B"}, {"completion": "4", "answer": 4}]
    with pytest.raises(InputError, match=r"needs a column `source`.*sums, quiz"):
        run_score(config, write_jsonl(tmp_path / "a.jsonl", rows))
    rows = [row | {"source": source} for row, source in zip(rows, ["quiz", "sums"], strict=True)]
    results = run_score(config, write_jsonl(tmp_path / "a.jsonl", rows))
    assert [result["rewards"] for result in results] == [{"multiple_choice": 1}, {"math": 1}]


def test_score_shows_texts_and_errors_without_secrets(tmp_path):
    source = "def f(completion, key): return {'score': {'a': 1}[completion.replace('b', key)], 'why': f'Asked {key}.'}"
    (tmp_path / "mine.py").write_text(source)
    entry = {"function": f"{tmp_path}/mine.py:f", "settings": {"key": "open-sesame"}, "secrets": ["key"]}
    config = load_config("quickstart", rewards=[entry])
    good, bad = run_score(config, write_jsonl(tmp_path / "a.jsonl", [{"completion": "a"}, {"completion": "b"}]))
    assert good == {"row": 1, "reward": 1, "rewards": {"f": 1}, "reward_texts": {"f/why": "Asked [hidden]."}}
    assert bad["error"] == "f raised KeyError: '[hidden]'"


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="GSM8K and MATH-500 are not beside the checkout")
def test_math_accepts_reference_solutions_and_rejects_them_for_other_golds(tmp_path):
    right, wrong = [], []
    for name, solution in (("gsm8k", "answer"), ("math500", "solution")):
        rows = read_jsonl(SHARED_DATA / name / "test.jsonl")
        golds = [row["answer"].rpartition("####")[2].strip() for row in rows]
        for i, (row, gold) in enumerate(zip(rows, golds, strict=True)):
            other = next(other for other in golds[i + 1 :] + golds if other.split("=")[-1] != gold.split("=")[-1])
            right.append({"completion": row[solution], "answer": row["answer"]})
            wrong.append({"completion": row[solution], "answer": other})
    config = load_config("quickstart", ["rewards.0.workers=1"])
    results = run_score(config, write_jsonl(tmp_path / "saved.jsonl", right + wrong))
    assert [result["reward"] for result in results] == [1] * len(right) + [0] * len(wrong)
