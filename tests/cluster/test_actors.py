"""Every wait ends, and says why."""

import os
import signal
import sys
import time

import psutil
import pytest
import ray.cloudpickle

from grpo.cluster.actors import POLL_SECONDS, Actor, first_completed, gather
from grpo.cluster.host import note_progress
from grpo.errors import ActorError, ActorLostError
from tests.support.processes import actor_options, left_alive

pytestmark = pytest.mark.usefixtures("shared_ray")
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Obedient:
    def run(self, code):
        return eval(code, {"os": os, "signal": signal, "time": time, "note_progress": note_progress})


def started(folder, **recovery):
    actor = Actor("helper", actor_options(folder))  # starting a process can take longer than the limits below
    actor.build(Obedient)
    process = psutil.Process(actor.call(Obedient.run, "os.getpid()").result())
    actor.options = actor_options(folder, **{"heartbeat_timeout": 2} | recovery)
    return actor, process


@pytest.mark.parametrize(
    ("code", "recovery", "message"),
    [
        ("signal.raise_signal(signal.SIGSTOP)", {}, "helper has given no sign of life.*heartbeat_timeout"),
        ("time.sleep(999)", {"call_timeout": 3}, "helper has made no progress in `run` for 3 s.*call_timeout"),
        ("os.kill(os.getpid(), signal.SIGKILL)", {}, "helper died.*If it ran out of memory: Lower some.setting"),
    ],
)
def test_a_lost_actor_is_noticed_and_can_be_ended(tmp_path, code, recovery, message):
    actor, process = started(tmp_path, **recovery)
    with pytest.raises(ActorLostError, match=message):
        actor.call(Obedient.run, code).result()
    actor.stop()
    assert left_alive([process]) == []


def test_a_call_that_advances_outlives_the_deadline(tmp_path):
    actor, _ = started(tmp_path, call_timeout=2)
    assert actor.call(Obedient.run, "len([(time.sleep(0.25), note_progress()) for _ in range(18)])").result() == 18
    actor.stop()


def test_calls_that_end_one_by_one_are_looked_at_only_once_in_a_while(tmp_path, monkeypatch):
    """To look at all the others each time that one ends would be to look at 100 × 101 / 2 of them."""
    (actor, _), looked_at, wait = started(tmp_path), [], ray.wait
    monkeypatch.setattr(ray, "wait", lambda refs, **options: looked_at.append(len(refs)) or wait(refs, **options))
    start = time.monotonic()
    assert gather([actor.call(Obedient.run, f"time.sleep(0.01) or {n}") for n in range(100)]) == list(range(100))
    assert sum(looked_at) <= (2 * 100 + 1) * (1 + (time.monotonic() - start) / POLL_SECONDS)
    actor.stop()


def test_an_actor_that_hangs_is_noticed_among_others_that_keep_answering(tmp_path):
    (busy, _), (stuck, _) = started(tmp_path), started(tmp_path, call_timeout=1)
    hanging, outcomes = stuck.call(Obedient.run, "time.sleep(999)"), {}
    while hanging not in outcomes:
        outcomes = first_completed([busy.call(Obedient.run, "time.sleep(0.02)"), hanging])
    assert "has made no progress" in str(outcomes[hanging])
    busy.stop()
    stuck.stop()


def test_the_loss_of_an_actor_is_reported_before_the_errors_that_it_causes(tmp_path):
    (first, _), (second, _) = started(tmp_path), started(tmp_path)
    calls = [first.call(Obedient.run, "1 / 0"), second.call(Obedient.run, "os.kill(os.getpid(), signal.SIGKILL)")]
    ray.wait([call.ref for call in calls], num_returns=2)
    with pytest.raises(ActorLostError):
        gather(calls)
    first.stop()


def test_an_error_that_cannot_be_pickled_keeps_its_message(tmp_path):
    code = "exec('error = ValueError(\"the cause\"); error.held = (_ for _ in ()); raise error')"
    with pytest.raises(ActorError, match="helper failed with ValueError: the cause"):
        started(tmp_path)[0].call(Obedient.run, code).result()


def test_out_of_memory_says_which_setting_to_lower(tmp_path):
    with pytest.raises(ActorError, match=r"It ran out of memory. Lower some\.setting"):
        started(tmp_path)[0].call(Obedient.run, "bytearray(2**60)").result()


def test_an_actors_error_names_it_and_its_log(tmp_path):
    with pytest.raises(ActorError, match=r"(?s)parser failed with ValueError: invalid literal.*parser\.log"):
        Actor("parser", actor_options(tmp_path)).build(int, "seven").result()
    assert "Traceback" in (tmp_path / "parser.log").read_text()
