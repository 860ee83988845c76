"""Plain progress output, and notes."""

import logging
import time

import pytest

from grpo.runs import progress
from grpo.runs.progress import Display
from grpo.runs.terminal import without_repeated_notes

pytestmark = pytest.mark.quick


def test_a_long_phase_is_named_with_its_progress_and_a_short_one_is_not(monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "say", lambda line, style: lines.append(line))
    with Display() as shown:
        shown.phase("loading", announce=True)
        shown.phase("sync")
    assert lines == ["loading..."]
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.01)
    shown = Display()
    shown.phase("sample", unfinished=lambda: 1200)
    deadline = time.monotonic() + 60
    with shown:
        while len(lines) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert lines[1].startswith("sample: ")
    assert lines[1].endswith(" s so far, 1,200 samples to go")


def test_each_set_and_each_reward_is_shown_apart(capsys):
    def figures(prefix, total, share):
        found = {"pass@1": share, total: share + 1, "reward/math": share, "reward/tags": 1, "reward/tags/extra": 9}
        return {prefix + key: value for key, value in (found | {"length/mean": 5, "prompts": 7}).items()}

    metrics = (
        figures("", "reward/mean", 0.5) | figures("source/a/", "reward", 0.25) | figures("source/b/", "reward", 0.75)
    )
    shown = Display()
    shown.set_steps(10)
    shown.evaluation(3, metrics)
    shown.step(3, metrics | {"time/step": 1.0})
    *evaluation, step = capsys.readouterr().err.splitlines()
    assert evaluation == [
        "eval at step 3:  pass@1 50.0%  reward 1.500  math 0.500  tags 1.000  length 5.0",
        "  a (7 prompts):  pass@1 25.0%  reward 1.250  math 0.250  tags 1.000  length 5.0",
        "  b (7 prompts):  pass@1 75.0%  reward 1.750  math 0.750  tags 1.000  length 5.0",
    ]
    assert step.startswith("step 3/10  reward 1.500  math 0.500  tags 1.000  grad")
    assert step.endswith("a 1.250  b 1.750  left 0:00:07")


def test_repeated_notes_are_dropped_only_within_the_block(capsys):
    warn = logging.getLogger("grpo").warning
    with without_repeated_notes():
        for text in ("a", "b", "a"):
            warn(text)
    warn("a")
    assert capsys.readouterr().err.splitlines() == ["note: a", "note: b", "note: a"]


def test_turns_are_shown_only_for_episodes(capsys):
    metrics = {"reward/mean": 1.0, "length/mean": 5, "time/step": 1.0}
    for more in ({}, {"turns/mean": 2.5}):
        Display().step(0, metrics | more)
        Display().evaluation(0, metrics | more)
    assert ["turns 2.5" in line for line in capsys.readouterr().err.splitlines()] == [False, False, True, True]
