"""An actor that is forked has the server's imports, and is otherwise like any other."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from grpo.cluster.actors import Actor, actor_environment, gather
from grpo.cluster.fork_server import fork_server
from grpo.cluster.placement import Resources
from tests.support.processes import actor_options, left_alive

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"), pytest.mark.usefixtures("shared_ray")]
UNUSED_MODULE = "tabnanny"


def serving(module=UNUSED_MODULE):
    return fork_server(actor_environment(Resources(1)), "importlib:import_module", module)


def evaluate(actor, code):
    return actor.run(eval, f"(lambda os, signal, sys: {code})(*map(__import__, ['os', 'signal', 'sys']))", {})


def is_forked(actor):
    return evaluate(actor, f"{UNUSED_MODULE!r} in sys.modules").result()


def process_of(actor):
    return psutil.Process(evaluate(actor, "os.getpid()").result())


def test_a_fork_has_the_surroundings_of_any_actor_and_does_not_outlive_the_server(tmp_path, monkeypatch):
    options = actor_options(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # not a string, as happens in notebooks
    with serving():
        fork, plain = Actor("fork", options), Actor("plain", replace(options, resources=Resources(2)))
        assert (is_forked(fork), is_forked(plain)) == (True, False)
        surroundings = "(dict(os.environ), os.getcwd(), signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []))"
        (environment, *rest), expected = gather([evaluate(actor, surroundings) for actor in (fork, plain)])
        assert {name for name, value in expected[0].items() if environment.get(name) != value} == {"OMP_NUM_THREADS"}
        assert rest == list(expected[1:]) == [os.getcwd(), True]
        process = process_of(fork)
        server = process.parent()
        folder = Path(server.cwd())
        assert folder.stat().st_mode & 0o777 == 0o700  # or another user could have the server run a command
        process.suspend()
    assert left_alive([server, process]) == []
    assert not folder.exists()
    plain.stop()


@pytest.mark.slow  # Ray waits five seconds before it kills
def test_ray_can_end_a_fork_that_is_stopped_and_spares_the_others(tmp_path):
    with serving():
        stopped, other = (Actor(name, actor_options(tmp_path)) for name in ("stopped", "other"))
        assert is_forked(other)
        (process := process_of(stopped)).suspend()
        stopped.stop()
        assert left_alive([process]) == []
        assert is_forked(other)


def test_a_fork_outlives_a_server_that_is_killed_and_still_ends_with_its_stand_in(tmp_path):
    with serving():
        actor = Actor("fork", actor_options(tmp_path))
        server = (process := process_of(actor)).parent()
        server.kill()
        assert left_alive([server]) == []
        assert evaluate(actor, "__import__('time').sleep(1.5) or os.getpid()").result() == process.pid
        later = Actor("later", actor_options(tmp_path))
        assert not is_forked(later)
        raylet = process_of(later).parent()
        (stand_in,) = [child for child in raylet.children() if "stand-in" in " ".join(child.cmdline())]
        process.suspend()
        stand_in.kill()
        assert left_alive([process]) == []
        later.stop()


def test_if_the_servers_imports_fail_an_actor_starts_as_usual(tmp_path):
    with serving("no_such_module"):
        actor = Actor("helper", actor_options(tmp_path))
        assert process_of(actor).parent().name() == "raylet"
        actor.stop()
