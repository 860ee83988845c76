"""`grpo check` pays the gold in the form that the rewards ask for, and tries to cheat them."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from grpo.commands import reward_check, synthetic
from grpo.commands.check import run_check
from grpo.config.loading import load_config
from grpo.errors import InputError
from tests.support.runs import write_jsonl

ALL_CLEAR = "Nothing stands in the way of training."
SUMS = [{"prompt": f"What is {a} + {a + 3}?", "answer": str(2 * a + 3)} for a in range(10, 40)]
WORKED = [row | {"answer": f"Add them up, and see.\n#### {row['answer']}"} for row in SUMS]
LISTING, UNCLOSED = "can be earned by listing every candidate", "can be earned by an unclosed <think>"

REWARDS = r"""
import json
import re

def contains(completion, answer):
    return answer.split("#### ")[-1] in completion

def strict(completion, answer):
    stated = re.sub(r"(?s)<think>.*</think>|</?answer>", "", completion).strip()
    return stated == answer.split("#### ")[-1]

def tagged(completions, **kwargs):
    return [f"<got>{gold}</got>" == text for text, gold in zip(completions, kwargs["answer"])]

def adds(completion, answer):
    return not re.search("[a-z]", completion) and sum(map(int, re.findall(r"\d+", completion))) == int(answer)

def always(completion, answer):
    return 1

def brevity(completion):
    return max(0, 1 - len(completion) / 200)

def odd_form(data_source, solution_str, ground_truth, extra_info=None):
    return solution_str.startswith("Well,")

def counted(completion, answer):
    with open(__file__ + ".calls", "a") as file:
        file.write(".")
    return completion == answer
"""


@pytest.fixture
def check(tiny, tmp_path, monkeypatch):
    """The report, and its findings. A reward that is no built-in is one of REWARDS."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARDS)

    def run(rewards, rows=SUMS, **data):
        data = {"train": str(write_jsonl(tmp_path / "rows.jsonl", rows)), **data}
        config = {"model": {"name": str(tiny())}, "data": data, "rewards": rewards}
        config["rollout"] = {"engine": "transformers", "max_new_tokens": 8}
        report = "\n".join(run_check(load_config(config))[0])
        findings = re.findall(r"^  on (.*)\.$", report, re.M)
        assert (ALL_CLEAR in report) == (not findings)
        return report, [finding.removeprefix("rows, ") for finding in findings]

    return run


def mine(name, weight=1.0):
    return {"function": f"mine.py:{name}", "weight": weight, "workers": 1}


@pytest.mark.parametrize(
    ("rewards", "rows", "expected"),
    [
        ([mine("contains")], SUMS, [f"contains {LISTING}", f"contains {UNCLOSED}"]),
        (
            [mine("contains"), {"name": "format", "weight": 0.5}],
            WORKED,
            [f"contains {LISTING}", f"contains {UNCLOSED}"],
        ),
        ([mine("adds")], SUMS, ["adds can be earned by the question's numbers"]),
        (["exact_match"], SUMS[:1] * 29 + SUMS[1:2], ["exact_match can be earned by the commonest gold"]),
        ([mine("always")], SUMS, ["the gold earns no more than a wrong answer from always"]),
        ([mine("tagged"), mine("brevity", 0.1)], SUMS, ["the gold earns nothing from tagged"]),
    ],
)
def test_a_shortcut_is_named_and_withholds_the_all_clear(check, rewards, rows, expected):
    assert check(rewards, rows)[1] == expected


@pytest.mark.parametrize(
    ("rewards", "rows", "gold"),
    [
        ([{"name": "math", "require_box": True, "workers": 1}], WORKED, r"boxed\{23\}' +math 1\n"),
        ([mine("strict"), {"name": "format", "weight": 5}], WORKED, r"</answer>' +strict 1, format 1\n"),
        ([mine("strict"), mine("contains", 0.1), mine("odd_form", 0.1)], SUMS, "'23' +strict 1, contains 1"),
        ([mine("tagged")], [r | {"prompt": r["prompt"] + " Use <got></got>."} for r in SUMS], "</got>' +tagged 1\n"),
        ([{"name": "regex", "pattern": r"So:\s*(\d+)!", "compare": True, "full_match": True}], SUMS, "23!' +regex 1\n"),
        (
            [{"name": "multiple_choice", "first_index": 0}],
            [row | {"answer": n % 2} for n, row in enumerate(SUMS)],
            "'A' +multiple_choice 1\n",
        ),
    ],
)
def test_sound_rewards_pay_the_gold_in_their_form_and_pass(check, rewards, rows, gold):
    report, findings = check(rewards, rows)
    assert findings == []
    assert re.search(f"\n  the gold .*{gold}", report), report


def test_each_source_is_tried_with_its_own_rewards_and_one_needs_no_gold(check, tmp_path):
    write_jsonl(tmp_path / "free.jsonl", [{"prompt": "Say something."}])
    write_jsonl(tmp_path / "open.jsonl", SUMS)
    names = {"rows": "exact_match", "free": "brevity", "open": "contains"}
    sources = [{"path": f"{source}.jsonl", "rewards": [name]} for source, name in names.items()]
    report, findings = check(["exact_match", mine("brevity"), mine("contains")], train=sources)
    assert findings == [f"open, contains {LISTING}", f"open, contains {UNCLOSED}"]
    assert report.count("There is no gold to compare them with") == 1


@pytest.mark.parametrize(("seconds", "rows", "most"), [(600, 12, 120), (0, 2, 30)])
def test_the_calls_are_bounded_and_fewer_for_a_slow_reward(check, tmp_path, monkeypatch, seconds, rows, most):
    monkeypatch.setattr(reward_check, "MAX_SECONDS", seconds)
    report, findings = check([mine("counted")], SUMS * 10)
    assert (findings, f"means over {rows} rows" in report) == ([], True)
    assert len((tmp_path / "mine.py.calls").read_text()) <= most


def test_reasoning_that_the_chat_template_has_opened_is_closed_before_the_gold():
    rendered, form = "user: 1 + 1? assistant: <think>\n", synthetic.AnswerFormat()
    assert all(
        template.count("</think>") == 1 and "<think>" not in template for template in synthetic.templates([], rendered)
    )
    texts = synthetic.completions(*[SimpleNamespace(content="1 + 1?", cells={})] * 2, rendered, None, [form])
    assert "think>" not in texts[synthetic.UNCLOSED, 0]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_code_tests_that_the_question_itself_passes_are_named(check):
    rows = [
        {"prompt": "Mend this:\n```python\ndef f(x):\n    return 2\n```", "answer": "x", "tests": "assert f(1) == 2"}
    ]
    assert check([{"name": "code", "workers": 1}], rows)[1] == ["code can be earned by the question repeated"]


def test_it_shows_a_prompt_the_lengths_and_what_is_dropped(tiny, tmp_path, cli):
    (tmp_path / "a.csv").write_text("Title\nQUESTION;ANSWER\r\nab\x1b[2J;007\r\nabc;N/A\r\n" + "x" * 300 + ";1")
    arguments = ["check", "quickstart", "data.train=a.csv", "data.eval=null", f"model.name={tiny()}"]
    done = cli(*arguments, "rewards.0.workers=1", "--rows", cwd=tmp_path)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"prompt": "ab\x1b[2J", "answer": "007"},
        {"prompt": "abc", "answer": "N/A", "dropped": "a missing or unreadable answer"},
        {"prompt": "x" * 300, "answer": "1", "dropped": "a prompt of over 236 tokens"},
    ]
    assert (
        "prompt from QUESTION, answer from ANSWER\n  prompt tokens: shortest 23, median 23, longest 23" in done.stderr
    )
    assert "| <s>user:ab_[2_<end>assistant:" in done.stderr
    assert re.search(r"'007' +math 1\n", done.stderr)
    assert list(tmp_path.iterdir()) == [tmp_path / "a.csv"]


def test_a_reward_that_always_fails_is_refused(tiny):
    with pytest.raises(InputError, match="failed on every trial"):
        run_check(load_config("quickstart", [f"model.name={tiny()}"], rewards=[lambda: 1 / 0]))


def test_a_faulty_plugin_is_named_before_the_model_is_looked_for():
    config = load_config("quickstart", {"model.name": "/no/model", "algorithm.surrogate": lambda policy: policy.sum()})
    with pytest.raises(InputError, match=r"algorithm.surrogate \(lambda\) returned the wrong shape"):
        run_check(config)


PUZZLES = [{"nums": [a, 2], "target": a + 2} for a in range(3, 11)]
WITHOUT_GOLD = r"""
import re

def reaches(completion, target):
    found = re.search(r"<answer>([\d +]*\d)</answer>", completion)
    return bool(found) and sum(map(int, found[1].replace(" ", "").split("+"))) == target

def solves(completion, nums, target):
    uses_all = re.findall(r"\d+", completion) == list(map(str, nums))
    return 0.1 * ("<answer>" in completion) + (uses_all and reaches(completion, target))

def lists(completion, nums):
    return all(str(number) in completion for number in nums)
"""


@pytest.mark.parametrize("has_prompt_column", [False, True])
@pytest.mark.parametrize(
    ("reward", "finding"),
    [("solves", None), ("reaches", "copying `target` from the question"), ("lists", "the question repeated")],
)
def test_a_cheat_that_earns_the_top_score_is_found_without_a_gold(check, tmp_path, reward, finding, has_prompt_column):
    (tmp_path / "mine.py").write_text(WITHOUT_GOLD)
    template = "Use each of 2 numbers {nums} for a total of **{target}**."
    rows = [row | {"prompt": template.format(**row)} for row in PUZZLES] if has_prompt_column else PUZZLES
    report, findings = check([mine(reward)], rows, **({} if has_prompt_column else {"prompt_template": template}))
    assert findings == ([f"{reward} can be earned by {finding}"] if finding else []), report
