import json

import pytest

from grpo import InputError
from grpo.commands.compare import Comparison
from tests.support.runs import write_jsonl

pytestmark = pytest.mark.quick


def evaluation(path, passes, text="question {}"):
    """`passes` has each prompt's number of passes among 4, or None."""
    rows = [
        {
            "input": text.format(number),
            "pass_rate": None if count is None else count / 4,
            "samples": [{"completion": f"try {n}", "passed": n < (count or 0)} for n in range(4)],
        }
        for number, count in passes
    ]
    return write_jsonl(path, rows)


def test_it_pairs_by_prompt_in_any_order_and_shows_what_changed(cli, tmp_path):
    a = evaluation(tmp_path / "a.jsonl", enumerate([0, 1, 4, 2, None]), "question {}\x1b[2J")
    b = evaluation(tmp_path / "b.jsonl", reversed(list(enumerate([4, 2, 3, 2, 1]))), "question {}\x1b[2J")
    found = json.loads(cli("compare", a, b, "--json", cwd=tmp_path).stdout)
    assert list(found) == ["difference", "low", "high", "prompts"]
    assert (found["difference"], found["prompts"]) == ((4 + 1 - 1) / 4 / 4, 4)
    assert found["low"] < 0 < found["high"]
    text = cli("compare", a, b, cwd=tmp_path).stdout
    won, lost = text.split("Won by B: 2 prompts")[1].split("Lost by B: 1 prompt")
    assert "+25.0 points" in text
    assert "within noise" in text
    assert won.index("question 0") < won.index("question 1")
    assert "question 2" in lost
    assert "B, 75% passed: try 3" in lost
    assert "\x1b" not in text


@pytest.mark.parametrize("numbers", [[0, 1], [0, 1, 3], [0, 1, 2, 3], [0, 1, 2, 2]])
def test_other_prompts_are_refused(tmp_path, numbers):
    a, b = (
        evaluation(tmp_path / f"{name}.jsonl", [(n, 1) for n in own]) for name, own in (("a", range(3)), ("b", numbers))
    )
    with pytest.raises(InputError, match=r"different prompts: 1 of the .* such as 'question [23]'"):
        Comparison(a, b)


def test_other_files_are_refused(tmp_path):
    a = evaluation(tmp_path / "a.jsonl", [(0, 1)])
    with pytest.raises(InputError, match=r"line 1 has no `pass_rate`.*grpo eval --out"):
        Comparison(a, write_jsonl(tmp_path / "eval.jsonl", [{"step": 0, "pass@1": 0.5}]))
    with pytest.raises(InputError, match=r"missing\.jsonl"):
        Comparison(a, tmp_path / "missing.jsonl")
