"""Whatever happens to a process, the run ends with the weights, metrics and samples of one that was left alone."""

import json
import re
import shutil
import signal
import subprocess
import time

import pytest

from grpo.runs.checkpoints import Checkpoints, read_checkpoint
from tests.support.runs import needs_vllm, read_jsonl
from tests.support.survival import PAUSING_IN_SAVES, STEPS, Run, outcome, run_to_the_end, survival_config
from tests.support.tiny import with_own_code

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    return survival_config(tiny(), tmp_path_factory.mktemp("survival"))


@pytest.fixture(scope="module")
def expected(config):
    result = outcome(run_to_the_end(config, config.parent / "undisturbed").path)
    assert all(row["grad_norm"] > 0.1 for row in result["metrics"])
    assert len({row["kl/beta"] for row in result["metrics"]}) > 3
    return result


def status(run):
    return json.loads((run.path / "run.json").read_text())["status"]


def saved(run):
    """The step of the newest checkpoint, which must be undamaged."""
    checkpoints = Checkpoints(run.path / "checkpoints")
    return read_checkpoint(checkpoints.path(checkpoints.steps()[-1])).state.step


def test_sigterm_to_every_process_saves_and_the_printed_command_finishes_the_run(config, expected, tmp_path):
    with Run(config, tmp_path) as run:
        run.pause_at(6)
        run.signal_all(signal.SIGTERM)
        assert run.finish() == 130, run.stderr
    assert (status(run), saved(run)) == ("interrupted", 5)
    printed = run.stderr.splitlines()[-1].removeprefix("To resume: ")
    subprocess.run(printed, shell=True, cwd="/", check=True, capture_output=True)
    assert outcome(run.path) == expected


def test_sigkill_at_an_epochs_end_mid_epoch_and_during_a_save(config, expected, tmp_path):
    for step, checkpoint in ((2, None), (5, 4), (8, 6)):
        with Run(config, tmp_path) as run:
            run.pause_at(step)
            run.process.kill()
            run.finish()
        assert checkpoint is None or saved(run) == checkpoint
    with Run(config, tmp_path, program=PAUSING_IN_SAVES) as run:
        run.pause_at("save-10")
        run.process.kill()
        run.finish()
    assert saved(run) == 9  # the best so far
    assert any(run.path.glob("checkpoints/.step-000010.*/model/*.safetensors"))
    assert "Resuming after step 9" in run_to_the_end(config, tmp_path).stderr
    assert outcome(run.path) == expected
    assert not any(run.path.glob("checkpoints/.*"))


def test_sigkill_with_top_p_stop_strings_an_adapter_and_a_control(config, tmp_path):
    first = ["algorithm.reference={}", "lora.rank=4", "lora.modules_to_save=[norm]", "train.steps=2"]
    adapter = run_to_the_end(config, tmp_path / "first", *first).path / "model"
    settings = [
        *("algorithm.reference={}", f"model.adapter={adapter}", "control=random", "train.passes=2"),
        *("rollout.top_p=0.8", "rollout.top_k=20", "rollout.stop=[e, '77']", "data.shuffle=false"),
        *("data.examples=[{prompt: a, completion: '1'}]", "data.keep.prompt.matches=[0-8][.]?$"),
        "rollout.engine_args.max_num_batched_tokens=128",
    ]
    steady = outcome(run_to_the_end(config, tmp_path / "steady", *settings).path)
    assert [row["grad_norm"] > 0 for row in steady["metrics"]] == [True] * 8
    with Run(config, tmp_path / "killed", *settings) as run:
        run.pause_at(6)
        assert run.actor("learner").nice() == run.actor("rollout-0").nice() == run.driver.nice()
        run.process.kill()
        run.finish()
    assert "Resuming after step 4" in run_to_the_end(config, tmp_path / "killed", *settings).stderr
    assert outcome(run.path) == steady


def test_ctrl_c_then_a_dead_learner_then_a_damaged_checkpoint(config, expected, tmp_path):
    with Run(config, tmp_path) as run:
        run.pause_at(4)
        run.signal_group()
        assert (run.finish(), saved(run)) == (130, 3), run.stderr
    with Run(config, tmp_path) as run:
        run.pause_at(10)
        run.actor("learner").kill()
        run.go_on()
        assert (run.finish(), status(run)) == (1, "failed")
    assert re.search(r"error: learner died.*micro_batch_tokens.*\nTo resume: .* --resume\n$", run.stderr)
    newest = run.path / "checkpoints" / f"step-{saved(run):06}" / "optimizer.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1] + b"\xff")
    assert "is damaged" in run_to_the_end(config, tmp_path).stderr
    assert outcome(run.path) == expected


def test_a_second_signal_exits_while_the_save_hangs(config, tmp_path):
    with Run(config, tmp_path, "recovery.heartbeat_timeout=999") as run:
        run.pause_at(4)
        run.actor("learner").suspend()
        run.signal_group()
        run.wait_for(lambda: "Saving step 3" in run.stderr)
        time.sleep(0.2)
        run.signal_group()
        assert (run.finish(seconds=30), status(run), saved(run)) == (130, "interrupted", 2)


@pytest.mark.parametrize("daemon", ["gcs_server", "raylet"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_lost_daemon_of_rays_ends_the_run_in_good_order(config, tmp_path, daemon, fault):
    with Run(config, tmp_path, "recovery.heartbeat_timeout=10", "rollout.engine=transformers") as run:
        run.pause_at(4)
        next(process for process in run.family() if process.name() == daemon).send_signal(fault)
        run.go_on()
        assert run.finish(seconds=200) in (0, 1)
    assert status(run) in ("finished", "failed"), run.stderr
    assert saved(run) >= 2


def test_a_raylet_that_hangs_under_a_call_to_the_object_store_ends_the_run(config, tmp_path):
    with Run(config, tmp_path, "learner.workers=2", "rollout.engine=transformers") as run:
        run.pause_at(4)
        next(process for process in run.family() if process.name() == "raylet").suspend()
        run.go_on()
        assert run.finish(seconds=200) == 1
    assert "raylet does not answer" in run.stderr
    assert saved(run) >= 2


def test_sigkill_leaves_nothing_even_of_a_stopped_worker(config, tmp_path):
    with Run(config, tmp_path) as run:
        run.pause_at(1)
        run.actor("rollout-0").suspend()
        run.process.kill()
        assert len(run.seen) > 5  # the end of the block checks that they are gone


def test_a_worker_that_keeps_dying_ends_the_run(config, tmp_path):
    with Run(config, tmp_path, "recovery.max_restarts=1") as run:
        run.pause_at(6)
        (first := run.actor("rollout-0")).kill()
        run.go_on()
        run.wait_for(lambda: len(run.starts("rollout-0")) == 2)
        assert run.actor("rollout-0").pid != first.pid
        run.actor("rollout-0").kill()
        assert run.finish() == 1
    assert re.search(r"replaced 1 times \(recovery.max_restarts\).*\nTo resume: ", run.stderr)
    assert saved(run) == 6  # which was learned, though it could not be synced


def test_more_steps_equal_a_run_that_always_had_them(config, tmp_path):
    settings = ["train.schedule=constant", "eval.every=2"]
    long = run_to_the_end(config, tmp_path / "long", *settings)
    run_to_the_end(config, tmp_path / "extended", *settings, "train.steps=4")
    assert outcome(run_to_the_end(config, tmp_path / "extended", *settings).path) == outcome(long.path)


def test_steps_that_are_not_finite_are_skipped_and_several_stop_the_run(config, tmp_path):
    for step in (2, 5, 6, 7):
        (tmp_path / f"overflow-{step}").touch()
    with Run(config, tmp_path, "algorithm.scale=none", "rewards.0.weight=1e10", "checkpoint.keep=9") as run:
        assert run.finish() == 1
    assert "not finite in 3 steps in a row" in run.stderr
    assert "NaN" not in (text := (run.path / "metrics.jsonl").read_text()) and "Infinity" not in text  # noqa: PT018
    assert [row["skipped"] for row in read_jsonl(run.path / "metrics.jsonl")] == [0, 1, 0, 0, 1, 1, 1]
    versions = [read_jsonl(path)[0]["weights_version"] for path in sorted(run.path.glob("samples/step-*"))]
    assert versions == [0, 1, 1, 3, 4, 4, 4]
    for name in ("model/model.safetensors", "optimizer.safetensors"):
        assert len({(run.path / "checkpoints" / f"step-00000{step}" / name).read_bytes() for step in (4, 6)}) == 1


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap, to make a small disk")
def test_a_full_disk_leaves_the_last_checkpoint_whole(config, expected, tmp_path):
    (tmp_path / "run").mkdir()
    size = sum(path.stat().st_size for path in config.parent.glob("undisturbed/run/checkpoints/step-000012/**/*"))
    disk = ["bwrap", "--dev-bind", "/", "/", "--size", str(int(1.6 * size)), "--tmpfs", str(tmp_path / "run")]
    with Run(config, tmp_path, wrap=[*disk, "sh", "-c", '"$@"; s=$?; cp -r run rescued; exit $s', "sh"]) as run:
        assert run.finish() == 1, run.stderr
    assert re.search(r"(?s)free some space.*The disk is full.*To resume: ", run.stderr), run.stderr
    (tmp_path / "rescued").replace(run.path)
    assert saved(run) == 2
    assert outcome(run_to_the_end(config, tmp_path).path) == expected


def test_two_runs_side_by_side_do_not_disturb_each_other(config, expected, tmp_path):
    with Run(config, tmp_path / "a") as first, Run(config, tmp_path / "b") as second:
        second.pause_at(3)
        intruder = subprocess.run(second.process.args, capture_output=True, text=True)
        assert (intruder.returncode, "another run is writing" in intruder.stderr) == (2, True)
        assert first.finish() == 0
        second.go_on()
        assert second.finish() == 0
    assert outcome(first.path) == outcome(second.path) == expected
    assert len(expected["metrics"]) == STEPS


def test_a_model_with_its_own_code_trains_and_resumes_when_that_is_asked_for(config, tiny, tmp_path):
    model = with_own_code(tiny("llama"), tmp_path / "own", tmp_path / "ran")
    settings = [f"model.name={model}", "model.trust_remote_code=true", "rollout.engine=transformers"]
    for steps in (2, 3):
        run = run_to_the_end(config, tmp_path, *settings, f"train.steps={steps}")
    assert "Resuming after step 2" in run.stderr
    assert (run.path / "model" / "own.py").is_file()


@needs_vllm
def test_an_engine_of_two_processes_stays_in_sync_and_is_replaced_if_one_dies(config, tmp_path):
    with Run(config, tmp_path, "rollout.tensor_parallel=2") as run:
        run.pause_at(3)
        parts = [child for child in run.actor("rollout-0").children() if "Worker" in " ".join(child.cmdline())]
        assert len(parts) == 2
        parts[1].kill()
        run.go_on()
        assert run.finish() == 0, run.stderr
    assert len(run.starts("rollout-0")) == 2
    assert max(row["sync/logprob_gap"] for row in outcome(run.path)["metrics"]) < 1e-4


def test_a_lost_rank_ends_the_run_and_two_ranks_resume_to_the_bit(config, tmp_path):
    steady = run_to_the_end(config, tmp_path / "steady", "learner.workers=2")
    with Run(config, tmp_path / "struck", "learner.workers=2") as run:
        run.pause_at(6)
        run.actor("learner-1").kill()
        run.go_on()
        assert run.finish() == 1
    assert "To resume: " in run.stderr
    assert saved(run) == 4
    assert outcome(run_to_the_end(config, tmp_path / "struck", "learner.workers=2").path) == outcome(steady.path)
