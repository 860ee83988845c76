"""Rewards that raise, hang, eat memory or kill their process."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rewards import runner
from rewards.records import RewardError
from tests.support.processes import left_alive
from tests.support.runs import ROOT
from tests.support.scoring import make_scorer, reward_input, score_groups, scores, totals

DOES_AS_TOLD = """
import os, signal, subprocess, sys, time
def eat():
    held = []
    while True:
        held.append(bytearray(2**24))
def f(completion):
    return eval(completion)
def batch(completions):
    return [f(completion) for completion in completions]
async def coroutine(completion):
    return f(completion)
"""
FAULTS = {
    "1 / 0": "raised ZeroDivisionError",
    "sys.exit(0)": "raised SystemExit",
    "float('nan')": "It returned nan",
    "'1'": "It returned '1'",
    "[1.0]": "It returned [1.0]",
    "{'points': 1}": "It returned {'points': 1}",
    "time.sleep(1e6)": "timed out after 0.5 s",
    "os.kill(os.getpid(), signal.SIGSTOP)": "timed out after 0.5 s",
    "os.kill(os.getpid(), signal.SIGKILL)": "ended by signal 9",
    "os._exit(0)": "ended with status 0",
    **({"eat()": "ran out of memory at 0.1 GiB"} if sys.platform == "linux" else {}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_one_sample_and_is_shown_once(own, fault, notes):
    timeout = 0.5 if "timed out" in FAULTS[fault] else 30  # or a busy machine could turn another fault into this one
    results = scores(own(DOES_AS_TOLD, timeout=timeout, memory_gib=0.1), ["1", fault, "2", fault, "3"])
    assert [result.total for result in results] == [1, 0, 2, 0, 3]
    assert [FAULTS[fault] in result.failures.get("f", "") for result in results] == [False, True, False, True, False]
    (note,) = notes
    assert f"completion: {fault!r}" in note
    assert ("return eval(completion)" in note) == (fault in ("1 / 0", "sys.exit(0)", "eat()"))


@pytest.mark.parametrize("name", ["batch", "coroutine"])
@pytest.mark.parametrize("fault", ["1 / 0", "float('nan')", "time.sleep(1e6)", "os._exit(0)"])
def test_in_a_call_with_others_too(own, name, fault, monkeypatch):
    entry = {"function": own(DOES_AS_TOLD)["function"][:-1] + name, "workers": 1}
    if "sleep" in fault:  # three calls in a row run into the deadline
        monkeypatch.setattr(runner, "GRACE_SECONDS", 0.2)
        entry["timeout"] = 0.2
    results = scores(entry, ["1", "2"], ["3", fault, "4"])
    assert [(result.total, bool(result.failures)) for result in results] == [(1, 0), (2, 0), (3, 0), (0, 1), (4, 0)]


def test_the_rest_of_a_group_is_still_scored_together(own):
    entry = own("def f(completions): return [int(c) / sum(map(int, completions)) for c in completions]")
    assert [result.total for result in scores(entry, ["1", "x", "3"])] == [0.25, 0, 0.75]


def test_a_batch_reward_that_works_only_in_pieces_is_not_passed_over_in_silence(own, notes):
    assert [r.total for r in scores(own("def f(completions): return [1]"), "ab", "cd")] == [1] * 4
    (note,) = notes
    assert "must return a list of 2" in note


def test_threads_that_an_async_reward_left_hanging_do_not_starve_later_samples(own):
    source = """
import asyncio, time
async def f(completion):
    return await asyncio.to_thread(time.sleep, int(completion)) or 1
"""
    results = scores(own(source, timeout=0.5, batch_size=40), ["999"] * 40, ["0"])
    assert [result.total for result in results] == [0] * 40 + [1]


def test_time_in_the_queue_does_not_count(own):
    assert totals(own(DOES_AS_TOLD, timeout=0.5), ["time.sleep(0.05) or 1"] * 15) == [1] * 15


@pytest.mark.parametrize(
    ("settings", "others", "after_error", "after_timeout"),
    [
        ({}, ["1", "2"], 0, 0),  # not the others' lowest, which all of them may have earned
        ({}, ["-1", "0"], -1, -1),
        ({"weight": -1}, ["0", "3"], -3, -3),
        ({"on_failure": -5, "weight": 2}, ["1", "2"], -10, -10),
        ({"on_failure": "unscored"}, ["-1", "1"], None, -1),
    ],
)
def test_the_user_chooses_the_score_but_a_time_out_never_escapes(own, settings, others, after_error, after_timeout):
    entries = [own(DOES_AS_TOLD, timeout=0.3, **settings), {"name": "regex", "pattern": "never"}]
    results = scores(entries, [others[1], "1 / 0", "time.sleep(9)", "exec('raise TimeoutError')"], [others[0]])
    assert [result.total for result in results[1:4]] == [after_error, after_timeout, after_timeout]


@pytest.mark.parametrize(
    ("settings", "batches", "message"),
    [
        ({"on_failure": "stop"}, ["1x"], "on_failure is stop"),
        ({}, ["xx"], "all 2 samples so far"),
        ({}, ["1xx", "1xx", "1x", "1xx", "xxx", "1xx"], "over 50% of the samples of 3 batches"),
        ({"max_failure_rate": 0.1}, ["11x", "11x", "11x"], "over 10%"),
        ({}, ["1" + "x" * 10], "10 prompts in a row"),
    ],
)
def test_a_reward_that_keeps_failing_stops_the_run(own, settings, batches, message):
    with make_scorer(own(DOES_AS_TOLD, **settings)) as scorer:
        for batch in batches[:-1]:
            score_groups(scorer, *([reward_input(text)] for text in batch))
        with pytest.raises(RewardError, match=f"(?s){message}.*NameError.*completion: 'x'"):
            score_groups(scorer, *([reward_input(text)] for text in batches[-1]))


def test_unless_the_user_says_otherwise(own):
    with make_scorer(own(DOES_AS_TOLD, max_failure_rate=1)) as scorer:
        assert [score_groups(scorer, *[[reward_input("x")]] * 12)[0].total for _ in range(4)] == [0] * 4


def test_a_process_that_dies_while_idle_costs_no_sample(own):
    with make_scorer(own(DOES_AS_TOLD)) as scorer:
        worker = psutil.Process(int(score_groups(scorer, [reward_input("os.getpid()")])[0].total))
        worker.kill()
        assert left_alive([worker]) == []
        assert score_groups(scorer, [reward_input("1")])[0].total == 1


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_nor_does_one_that_is_killed_or_stopped_once_while_it_works(own, tmp_path, name, notes):
    once = f"os.path.exists('{tmp_path}/x') or open('{tmp_path}/x', 'w') and os.kill(os.getpid(), signal.{name})"
    assert [result.total for result in scores(own(DOES_AS_TOLD, timeout=0.5), [once])] == [1]
    assert "Another has done its work" in notes[0]


def test_a_file_that_was_edited_during_the_run_is_not_loaded_in_silence(own, notes):
    with make_scorer(own(DOES_AS_TOLD)) as scorer:
        score_groups(scorer, [reward_input("1"), reward_input("os._exit(0)")])
        own("def f(): return 7")
        assert score_groups(scorer, [reward_input("1")])[0].total == 7
    assert "has changed" in notes[-1]


def test_a_hung_reward_and_its_children_end_when_the_driver_is_killed(own, tmp_path):
    hang = (
        f"subprocess.Popen(['sleep', '999'], start_new_session=True) and open('{tmp_path}/started', 'w') and 9**9**9**9"
    )
    script = f"from tests.support.scoring import scores; scores({own(DOES_AS_TOLD)!r}, [{hang!r}])"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as driver:
        while not (tmp_path / "started").exists() and driver.poll() is None:
            time.sleep(0.05)
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert len(family) == 6  # with the parent, two keepers and the watchdog
    assert left_alive(family) == []


def test_a_sample_is_not_charged_when_a_process_is_killed_with_its_parent(tmp_path, notes):
    def once_killed(completion):
        if not (mark := tmp_path / "killed").exists():
            mark.touch()
            for ancestor in psutil.Process().parents()[:2]:  # its keeper, and the parent
                ancestor.terminate()
            os.kill(os.getpid(), signal.SIGTERM)
        return 1

    assert totals([once_killed], ["a"]) == [1]
    assert "Another has done its work" in notes[-1]
