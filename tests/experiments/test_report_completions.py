"""Which completions a report picks."""

import tracemalloc

import pytest

from grpo.experiments.report.command import pick_completions, run_report
from grpo.experiments.report.study import read_study
from tests.support.reports import sample_row, write_mixed_run, write_run
from tests.support.runs import write_jsonl

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("no_notes")]


def picked(folder):
    return pick_completions(read_study([folder]).arms[0])


def test_each_set_has_its_best_its_worst_and_one_prompt_before_and_after(tmp_path):
    found = picked(write_mixed_run(tmp_path / "a")).by_source
    assert list(found) == ["easy", "hard"]
    hard = found["hard"]
    assert [(sample.text, sample.reward) for sample in hard.best] == [
        ("It is 10", 1.25),
        ("It is 8", 1.2),
        ("It is 6", 1.15),
    ]
    assert [(sample.text, sample.reward) for sample in hard.worst] == [
        ("It is 3", 0.05),
        ("It is 5", 0.1),
        ("It is 7", 0.15),
    ]
    assert (hard.before.source, hard.before.text, hard.after.text) == ("hard", "Let me think about 3", "It is 3")
    assert (hard.after.answer, hard.after.rewards) == ("2", {"math": 0, "tidy": 0.1})


def test_a_prompt_is_shown_once_and_what_is_unscored_or_damaged_is_not_ranked(tmp_path):
    path = write_mixed_run(tmp_path / "a") / "samples" / "eval-000004.jsonl"
    rows = [(1, "unscored", None), (1, "first", 1), (1, "second", 1), (2, "tied", 1), (3, "wrong", -1)]
    write_jsonl(path, [sample_row("easy", *row) for row in rows])
    path.write_bytes(b'[]\n{"source": 1}\n' + path.read_bytes() + b'{"sour')
    easy = picked(tmp_path / "a").by_source["easy"]
    assert [sample.text for sample in easy.best] == ["first", "tied", "wrong"]
    assert [sample.text for sample in easy.worst] == ["wrong", "first", "tied"]
    path.unlink()
    assert picked(tmp_path / "a").by_source == {}


@pytest.mark.parametrize(("late", "texts"), [((7, 2), ("early 2", "late 2")), ((7, 8), ("early 1", "late 7"))])
def test_without_evaluations_training_samples_stand_in(tmp_path, late, texts):
    folder = write_run(tmp_path / "a", "control=random", held_out=False)
    for step, name, rows in ((1, "early", (1, 2)), (4, "late", late)):
        write_jsonl(folder / "samples" / f"step-{step:06}.jsonl", [sample_row("s", n, f"{name} {n}", 1) for n in rows])
    found = picked(folder)
    assert (found.held_out, found.blind) == (False, True)
    assert (found.by_source["s"].before.text, found.by_source["s"].after.text) == texts


def test_a_thinned_log_gives_the_first_and_last_steps_that_it_has(tmp_path):
    folder = write_run(tmp_path / "a", held_out=False)
    for path in (folder / "samples").iterdir():
        path.unlink()
    assert picked(folder).by_source == {}
    for step in (1, 3):
        write_jsonl(folder / "samples" / f"step-{step:06}.jsonl", [sample_row("s", 1, f"at {step}", 1)])
    found = picked(folder)
    assert (found.first_step, found.last_step) == (1, 3)
    assert (found.by_source["s"].before.text, found.by_source["s"].after.text) == ("at 1", "at 3")


def test_a_large_file_is_not_held_whole(tmp_path):
    folder = write_mixed_run(tmp_path / "a")
    for step in (0, 4):  # 10 MB each
        rows = [sample_row("easy", row, "x" * 10_000, row) for row in range(1000)]
        write_jsonl(folder / "samples" / f"eval-{step:06}.jsonl", rows)
    (arm,) = read_study([folder]).arms
    tracemalloc.start()
    try:
        best = pick_completions(arm).by_source["easy"].best[0]
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    assert (best.reward, "[7,000 characters left out]" in best.text) == (999, True)


def test_an_episode_is_shown_whole_and_as_text(tmp_path, monkeypatch):
    for name in ("save_figures", "save_pdfs"):  # which take seconds
        monkeypatch.setattr(f"grpo.experiments.report.command.{name}", lambda *_: [])
    folder = write_mixed_run(tmp_path / "a")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": "Go on. The door is shut."},
        {"role": "assistant", "content": "I will add.", "tool_calls": [call]},
        {"role": "tool", "name": "<i>", "content": "<script>\x1b[2J"},
        {"role": "assistant", "content": "2"},
    ]
    row = sample_row("easy", 1, "2", 1) | {"messages": messages, "opening_messages": 1, "finish_reason": "max_turns"}
    write_jsonl(folder / "samples" / "eval-000004.jsonl", [row])
    run_report([folder], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "user: Go on. The door is shut.</pre>" in page
    assert "<b>assistant:</b> I will add.\n→ add({&#34;a&#34;: 1})</pre>" in page
    assert "<b>tool &lt;i&gt;:</b> &lt;script&gt;\\x1b[2J</pre>" in page
    assert "stopped at the turn limit" in page
