import json
import signal
import time

import pytest

from grpo.runs.interrupts import Interrupts
from tests.support.survival import Run, survival_config


@pytest.mark.quick
def test_a_signal_waits_for_held_work_and_its_duplicate_is_no_second_signal():
    before, done = signal.getsignal(signal.SIGTERM), []

    def work():
        with Interrupts() as interrupts, interrupts.deferred():
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            done.append(interrupts.forced)

    with pytest.raises(KeyboardInterrupt):
        work()
    assert done == [False]
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.quick
def test_a_second_signal_waits_for_nothing():
    with Interrupts() as interrupts:
        with pytest.raises(KeyboardInterrupt), interrupts.deferred():  # noqa: PT012
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.1)
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("it went on")
        assert interrupts.forced


def test_ctrl_c_saves_exits_with_130_and_leaves_nothing(tiny, tmp_path):
    with Run(survival_config(tiny(), tmp_path), tmp_path, "rollout.engine=transformers") as run:
        run.pause_at(4)
        run.signal_group()
        assert run.finish() == 130
    assert json.loads((run.path / "run.json").read_text())["status"] == "interrupted"
    assert (run.path / "checkpoints" / "step-000003").is_dir()
    assert run.stderr.endswith(f"grpo train {run.path}/config.yaml output_dir={run.path} --resume\n")
