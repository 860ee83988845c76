"""Environments that raise, hang, eat memory or kill their process."""

import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import psutil
import pytest

from rewards.environments.records import Action
from rewards.records import ProcessLostError, RewardSetupError
from tests.support.environments import calling, make_environment, problem, said
from tests.support.processes import left_alive
from tests.support.runs import ROOT

DOES_AS_TOLD = '''
import os, random, signal, socket, subprocess, sys, time
socket.setdefaulttimeout(100)
seen = []
def eat():
    held = []
    while True:
        held.append(bytearray(2**24))
def draw():
    import numpy
    return random.random(), numpy.random.random()
def spawn(**options):
    return subprocess.Popen(["sleep", "1000"], **options).pid
def daemon():
    """It leaves its session and its parent. As it is only forked, it holds all that this process has open."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.setsid()
        if not os.fork():
            os.write(writing, str(os.getpid()).encode())
            time.sleep(1000)
        os._exit(0)
    os.waitpid(child, 0)
    return int(os.read(reading, 20))
def run(code: str):
    """Runs it.

    Args:
        code: What to run.
    """
    return eval(code)
class Game:
    def reset(self, first="None"):
        return eval(first)
    def step(self, action):
        result = eval(action)
        return result if isinstance(result, tuple) else (str(result), 1, False)
'''
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
FAULTS = {
    "sys.exit(3)": ("crash", "SystemExit: 3"),
    "os._exit(4)": ("crash", "with status 4"),
    "os.kill(os.getpid(), signal.SIGKILL)": ("crash", "by signal 9"),
    "os.killpg(0, signal.SIGKILL)": ("crash", "by signal 9"),
    "time.sleep(1e6)": ("timeout", ""),
    **({"eat()": ("memory", "MemoryError")} if sys.platform == "linux" else {}),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("game") / "game.py"
    path.write_text(DOES_AS_TOLD)
    return path


@pytest.fixture(scope="module")
def game(file):
    settings = {"memory_gib": 0.5, "max_observation_tokens": 10}
    with make_environment(factory=f"{file}:Game", tools=[f"{file}:run"], **settings) as environment:
        yield environment


def test_describing_a_tool_is_not_held_against_the_allowance(file):
    """Either build of torch needs more than this."""
    with make_environment(tools=[f"{file}:run"], memory_gib=0.02) as environment:
        assert environment.description.tools[0]["function"]["name"] == "run"


def process(episode, code="os.getpid()"):
    return psutil.Process(int(said(episode.act(Action(code)))))


@pytest.mark.parametrize("as_action", [Action, lambda code: calling("run", code=code)], ids=["step", "tool"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_only_its_episode(game, fault, as_action):
    sound, faulty = game.start(problem()), game.start(problem())
    started = [process(faulty), process(faulty, "spawn()")]
    if "sleep" in fault:
        faulty._timeout = 0.2
    with pytest.raises(ProcessLostError) as lost:
        faulty.act(as_action(fault))
    assert lost.value.failure == FAULTS[fault][0]
    assert FAULTS[fault][1] in lost.value.detail
    assert left_alive(started) == []
    assert said(sound.act(Action("1 + 1"))) == "2"
    sound.close()


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("'a', 1", "must return (observation, reward, done)"),
        ("'a', float('nan'), False", "the reward nan"),
        ("'a', '1', False", "the reward '1'"),
        ("[{'content': 'a'}], 1, False", "each with a role and a content"),
    ],
)
def test_a_step_that_raises_or_returns_nonsense_loses_the_episode(game, action, cause):
    with pytest.raises(ProcessLostError) as lost:
        game.start(problem()).act(Action(action))
    assert lost.value.failure == "exception"
    assert cause in lost.value.detail


@pytest.mark.parametrize(
    ("first", "cause"), [("1 / 0", "return eval"), ("'x' * 10**7", "no model can"), ("7", "a text")]
)
def test_so_does_a_reset(game, first, cause):
    with pytest.raises(ProcessLostError, match=cause):
        game.start(problem(columns={"first": first}))


def test_a_vast_observation_is_cut_before_it_is_sent(game):
    episode = game.start(problem())
    for action in (calling("run", code="'x' * 10**8"), Action("'x' * 10**8")):
        reply = episode.act(action)
        assert (said(reply), reply.cut_observations) == ("x" * 320, 1)
    many = episode.act(Action("[{'role': 'user', 'content': ''}] * 10**4, 0, False"))
    assert (len(many.messages), many.cut_observations) == (320, 1)
    assert episode.act(Action("'x' * 320")).cut_observations == 0
    assert said(episode.act(Action("chr(0xD800)"))) == "?"
    episode.close()


def test_state_belongs_to_one_episode(game):
    first, second = game.start(problem()), game.start(problem())
    counts = [said(each.act(Action("seen.append(0) or len(seen)"))) for each in (first, first, second)]
    assert counts == ["1", "2", "1"]
    first.close()
    second.close()


def test_reset_draws_from_the_groups_seed_and_steps_from_the_episodes(game):
    def drawn(seed):
        return str((random.Random(seed).random(), numpy.random.RandomState(seed).random()))

    for seed in (5, 6):
        episode = game.start(problem(columns={"first": "str(draw())"}, group_seed=3, seed=seed))
        assert episode.opening[-1]["content"] == f"the prompt\n\n{drawn(3)}"
        assert said(episode.act(Action("str(draw())"))) == drawn(seed)
        episode.close()


def test_episodes_wait_side_by_side(game, tmp_path):
    """Each waits until all have arrived, which never happens if one call holds up the others."""

    def play(number):
        episode = game.start(problem())
        episode.act(Action(f"os.mkdir('{tmp_path}/{number}')"))
        episode.act(Action(f"[time.sleep(0.01) for _ in iter(lambda: len(os.listdir('{tmp_path}')), 16)]"))
        return episode.finish(snapshot=False).reward

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(play, range(16))) == [0.0] * 16


def test_finishing_ends_what_the_episode_started(game):
    episode = game.start(problem())
    started = [process(episode, code) for code in ("os.getpid()", "spawn()", "spawn(start_new_session=True)")]
    episode.finish(snapshot=False)
    assert left_alive(started) == []


@on_linux
@pytest.mark.parametrize("fault", [None, *(fault for fault, (kind, _) in FAULTS.items() if kind == "crash")])
def test_a_daemon_ends_with_its_own_episode_and_no_other(game, fault):
    ending, other = game.start(problem()), game.start(problem())
    own, others = (process(each, "daemon()") for each in (ending, other))
    if fault:
        with pytest.raises(ProcessLostError, match=FAULTS[fault][1]):
            ending.act(Action(fault))
    else:
        ending.finish(snapshot=False)
    assert not own.is_running()  # not even as a zombie
    assert left_alive([others], seconds=0) == [others]
    other.close()
    assert not others.is_running()


@on_linux
@pytest.mark.parametrize("end", ["environment.close()", "os.kill(os.getpid(), 9)"])
def test_a_daemon_from_the_import_outlasts_a_crash_and_ends_with_the_run(written, end):
    script = f"""
import contextlib, os
from rewards.environments.records import Action
from tests.support.environments import make_environment, problem, said
environment = make_environment(factory="{written(DOES_AS_TOLD + "shared = daemon()")}:Game").thing
with contextlib.suppress(Exception):
    environment.start(problem()).act(Action("os._exit(1)"))
print(said((episode := environment.start(problem())).act(Action("f'{{shared}} {{daemon()}}'"))), flush=True)
input()
{end}
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdin=-1, stdout=-1, text=True) as driver:
        daemons = [psutil.Process(int(pid)) for pid in driver.stdout.readline().split()]
        assert len(left_alive(daemons, seconds=0)) == 2
        print(file=driver.stdin, flush=True)
        assert left_alive(daemons) == []


@on_linux
def test_a_daemon_ends_with_an_import_that_crashes(written, tmp_path):
    file = written(f"{DOES_AS_TOLD}open('{tmp_path}/pid', 'w').write(str(daemon())); os._exit(5)")
    with make_environment(factory=f"{file}:Game") as environment, pytest.raises(RewardSetupError, match="status 5"):
        environment.start(problem())
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_lost_loader_is_replaced_and_closing_ends_every_wait(file, notes, tmp_path):
    with ThreadPoolExecutor(1) as thread, make_environment(factory=f"{file}:Game", timeout=1000) as environment:
        old = environment.start(problem())
        loader = process(old, "os.getppid()").parent()
        started = [loader, *loader.children(), process(old, "spawn(start_new_session=True)")]
        loader.kill()
        assert left_alive([loader]) == []
        new = environment.start(problem())
        assert [said(each.act(Action("1"))) for each in (old, new)] == ["1", "1"]
        assert "Another loads its files anew" in notes[0]
        started += [process(new), *process(new).parents()[:2]]
        waiting = thread.submit(old.act, Action(f"os.mkdir('{tmp_path}/waits') or time.sleep(1e6)"))
        while not (tmp_path / "waits").exists():
            time.sleep(0.01)
        environment.close()
        with pytest.raises(ProcessLostError, match="Its process ended"):
            waiting.result(timeout=20)
        with pytest.raises(ProcessLostError, match="has been closed"):
            environment.start(problem())
        new.close()
        assert left_alive(started) == []


def test_no_process_outlives_a_killed_driver(file):
    script = f"""
from rewards.environments.records import Action
from tests.support.environments import make_environment, problem
episode = make_environment(factory="{file}:Game", timeout=1000).thing.start(problem())
episode.act(Action("spawn(start_new_session=True)"))
episode.act(Action("print('waiting', flush=True) or 9**9**9"))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.PIPE, text=True) as driver:
        assert driver.stderr.readline() == "waiting\n"
        started = psutil.Process(driver.pid).children(recursive=True)
        os.kill(driver.pid, signal.SIGKILL)
        assert len(started) == 6  # the loader, its watchdog, the episode, its child, and two keepers
        assert left_alive(started) == []


def test_code_that_never_loads_is_given_up_or_closed(written):
    file = written("import time; time.sleep(1e6)")
    late, waiting = (make_environment(factory=f"{file}:Game", start_timeout=seconds) for seconds in (0.2, 1000))
    with late as environment, waiting, pytest.raises(RewardSetupError, match="within start_timeout"):
        environment.start(problem())


def test_an_orphan_in_a_group_of_its_own_ends_with_its_episode(file):
    with make_environment(factory=f"{file}:Game") as environment:
        episode = environment.start(problem())
        orphan = process(episode, "int(subprocess.getoutput('timeout 1000 sleep 1000 >/dev/null 2>&1 & echo $!'))")
        while os.getpgid(orphan.pid) != orphan.pid:
            time.sleep(0.01)
        episode.finish(snapshot=False)
        assert left_alive([orphan]) == []
