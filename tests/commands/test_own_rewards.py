"""The commands, on users' own rewards and data."""

import json
import re
import shlex
from statistics import fmean
from types import SimpleNamespace

import pytest
import yaml

from grpo.commands.check import run_check
from grpo.commands.score import run_score
from grpo.config.loading import load_config
from grpo.errors import InputError
from tests.support.runs import ROOT, SHARED_DATA, command, read_jsonl, unexplained, write_jsonl

REWARDS = """
import os, time
from neighbour import share_of

def trl(prompts, completions, wanted, **kwargs):
    return [share_of(chat[0]["content"], letters) for chat, letters in zip(completions, wanted)]

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": share_of(solution_str, ground_truth), "index": extra_info["index"]}

def openrlhf(queries, prompts, labels):
    import numpy
    reply = queries[0].removeprefix(prompts[0])
    return {"rewards": numpy.array([share_of(reply, labels[0])])}

def faulty(completion):
    # A process that is killed gets a second try, so the sample that kills one must do so twice.
    again = ["die again"] * os.path.exists(f"die/{completion.encode().hex()}")
    for fault in ["sleep", "eat", "die", *again] if len(completion) >= 6 else []:
        try:
            os.mkdir(fault)
        except FileExistsError:
            continue
        open(f"{fault}/{completion.encode().hex()}", "w").close()
        held = []
        while fault == "eat":
            held.append(bytearray(2**26))
        time.sleep(1e6) if fault == "sleep" else os.kill(os.getpid(), 9)
    return 0.125
"""
# Each form alone decides what its source's samples get, and each asks for other characters.
WANTED = {"trl": "0123456789", "verl": "cfghijklmoqr", "openrlhf": "?+-*=()[]!#$%&"}


def share_of(text, wanted):
    return sum(character in wanted for character in text) / 6


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "neighbour.py").write_text("def share_of(text, wanted): return sum(c in wanted for c in text) / 6")
    write_jsonl(folder / "trl.jsonl", [{"prompt": [{"role": "user", "content": "1" * 9}], "wanted": WANTED["trl"]}])
    row = {"prompt": [{"role": "user", "content": "q" * 19}], "reward_model": {"ground_truth": WANTED["verl"]}}
    write_jsonl(folder / "verl.jsonl", [row | {"data_source": "letters", "extra_info": {"index": 7}}])
    (folder / "openrlhf.csv").write_text(f"Question;Label\n?;{WANTED['openrlhf']}\n", encoding="utf-16")
    sources = [{"path": f"{form}.*", "weight": 1, "rewards": [form, "faulty"]} for form in WANTED]
    config = {
        "model": {"name": str(tiny())},
        "data": {"train": sources},
        "rewards": [
            *(f"rewards.py:{form}" for form in WANTED),
            {"function": "rewards:faulty", "timeout": 3, "memory_gib": 0.1},
        ],
        "rollout": {"group_size": 24, "max_new_tokens": 6},
        "algorithm": {"kl": {"term": "none"}},
        "train": {"steps": 12, "prompts_per_step": 3, "learning_rate": 2e-3},
    }
    (folder / "mix.yaml").write_text(yaml.safe_dump(config))
    done = command("train", "mix.yaml", "output_dir=run", cwd=folder)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(folder=folder, err=done.stderr, metrics=read_jsonl(folder / "run" / "metrics.jsonl"))


@pytest.mark.parametrize("form", WANTED)
def test_each_foreign_form_trains_from_a_rewards_file_in_the_current_folder(run, form):
    curve = [step[f"reward/{form}"] for step in run.metrics]
    assert curve[0] < 0.35 < 0.7 < fmean(curve[-3:]), curve
    samples = [s for s in read_jsonl(run.folder / "run" / "samples" / "step-000005.jsonl") if s["source"] == form]
    assert len(samples) == 24
    expected = [share_of(sample["completion"], WANTED[form]) + 0.125 for sample in samples]
    assert [sample["reward"] for sample in samples] == pytest.approx(expected)
    assert run.metrics[4][f"source/{form}/reward"] == pytest.approx(fmean(expected))
    assert unexplained(run.metrics[0]) == []


def test_sleeping_for_ever_eating_all_memory_and_dying_each_cost_one_sample(run):
    assert [step["failed/faulty"] * 72 for step in run.metrics] == pytest.approx([3] + [0] * 11)
    samples = read_jsonl(run.folder / "run" / "samples" / "step-000001.jsonl")
    assert sorted(s["rewards"]["faulty"] for s in samples) == [0] * 3 + [0.125] * 69
    assert [run.err.count(f"faulty {what}") for what in ("timed out", "ran out of memory", "crashed")] == [1, 1, 1]


def test_score_gives_a_runs_samples_the_rewards_that_they_had(run):
    done = command("score", "run/config.yaml", "run/samples/step-000002.jsonl", cwd=run.folder)
    samples = read_jsonl(run.folder / "run" / "samples" / "step-000002.jsonl")
    assert [json.loads(line)["rewards"] for line in done.stdout.splitlines()] == [s["rewards"] for s in samples]


def test_score_reports_bad_rows_and_goes_on(tmp_path):
    (tmp_path / "f.py").write_text("def f(completion):\n    print('noise')\n    return 1 / len(completion)")
    rows = [("42", 42), ("42", "N/A"), (None, 1), ("", 1), ([{"role": "assistant", "content": "1"}], 1)]
    write_jsonl(tmp_path / "saved.jsonl", [{"completion": text, "Solution": gold} for text, gold in rows])
    done = command("score", "quickstart", "saved.jsonl", "rewards.1.function=f.py:f", "model.name=./no", cwd=tmp_path)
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


def test_check_shows_a_prompt_the_lengths_and_what_is_dropped(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("Title\nQUESTION;ANSWER\r\nab\x1b[2J;007\r\nabc;N/A\r\n" + "x" * 300 + ";1")
    arguments = ["check", "quickstart", "data.train=a.csv", "data.eval=null", f"model.name={tiny()}"]
    done = command(*arguments, "--rows", cwd=tmp_path)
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
    with pytest.raises(InputError, match="failed on every trial"):
        run_check(load_config("quickstart", [f"model.name={tiny()}"], rewards=[lambda: 1 / 0]))


def test_the_examples_in_the_docs_run(tiny, tmp_path, monkeypatch, shared_ray):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "rewards.md").read_text(), re.S)
    (tmp_path / "capitals.csv").write_text(dict(blocks)["csv"])
    for _, text in blocks:
        if named := re.match(r"# (\w+\.\w+)", text):
            (tmp_path / named[1]).write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny())))
    for line in dict(blocks)["sh"].splitlines():
        done = command(*shlex.split(line)[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 2 * 8

    write_jsonl(tmp_path / "saved.jsonl", [{"prompt": "?", "completion": "Answer: Paris", "answer": "Paris"}])
    lists = [yaml.safe_load(text)["rewards"] for kind, text in blocks if kind == "yaml"]
    results = [run_score(load_config("my.yaml", rewards=entries), tmp_path / "saved.jsonl")[0] for entries in lists]
    assert [result["reward"] for result in results] == pytest.approx([1.0935, 1, 3, 2.1]), results

    (script,) = [text for kind, text in blocks if kind == "python" and not text.startswith("#")]
    exec(script, {})
    (saved,) = [path for path in tmp_path.glob("runs/*/config.yaml") if path.parent.name != "first"]
    with pytest.raises(InputError, match="was a Python object"):
        load_config(saved)


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="GSM8K and MATH-500 are not beside the checkout")
@pytest.mark.parametrize(("name", "solution"), [("gsm8k", "answer"), ("math500", "solution")])
def test_math_accepts_reference_solutions_and_rejects_them_for_other_golds(tmp_path, name, solution):
    rows = read_jsonl(SHARED_DATA / name / "test.jsonl")
    golds = [row["answer"].rpartition("####")[2].strip() for row in rows]
    others = [
        next(other for other in golds[i + 1 :] + golds if other.split("=")[-1] != gold.split("=")[-1])
        for i, gold in enumerate(golds)
    ]
    saved = [
        {"completion": row[solution], "answer": gold}
        for answers in ([row["answer"] for row in rows], others)
        for row, gold in zip(rows, answers, strict=True)
    ]
    results = run_score(load_config("quickstart"), write_jsonl(tmp_path / "saved.jsonl", saved))
    assert [result["reward"] for result in results] == [1] * len(rows) + [0] * len(rows)
