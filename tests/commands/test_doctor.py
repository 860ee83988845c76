"""`grpo doctor` on this machine, and on machines that lack something."""

import json
import shutil
import sys
import sysconfig
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import grpo
from grpo.cli import app
from grpo.commands import doctor, trials
from grpo.commands.check import parse_gpus
from grpo.commands.random_model import TINY, write_task
from grpo.config.loading import load_config
from grpo.preflight import checks, machines, toolchain
from grpo.preflight.plan import make_plan
from grpo.runs.secrets import start_user_code
from tests.support.machines import with_gpu
from tests.support.runs import USERS_ENVIRONMENT, command, needs_vllm, plan_for, tiny_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPUs are supported only on Linux")


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(toolchain, "_cuda_of_library", lambda: 0)
    return lambda *facts: monkeypatch.setenv("PATH", with_gpu(tmp_path, *facts))


def failures():
    done = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ok"]) == (1, False)
    return {each["name"]: f"{each['found']} {each['fix']}" for each in report["checks"] if each["status"] == "failed"}


@needs_vllm
def test_it_passes_here_with_a_run_in_vllm_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(USERS_ENVIRONMENT, "HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setitem(USERS_ENVIRONMENT, "HF_TOKEN", "hf_secret")
    done = command("doctor", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    report = json.loads(done.stdout)
    assert report["ok"]
    assert report["checks"][-1]["name"] == "run over object-store"
    assert report["checks"][-1]["found"].startswith("2 steps in vllm and float32")
    assert report["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert "hf_secret" not in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("facts", "advice"),
    [
        (["550.54.15"], "driver is 550.54.15, and CUDA 13 needs 580 or later. Upgrade the driver."),
        (["580.65.06", "7.0"], "compute capability 7.0, and CUDA 13 needs 7.5 or more. Use a newer GPU."),
    ],
)
def test_an_old_driver_or_gpu_fails_with_its_fix(gpu, facts, advice):
    gpu(*facts)
    assert advice in failures()["driver"]


def test_an_old_driver_will_do_with_the_compatibility_library_or_an_older_cuda(gpu, monkeypatch):
    gpu("550.54.15")
    assert not toolchain.check_driver(12).fix
    monkeypatch.setattr(toolchain, "_cuda_of_library", lambda: 13)
    assert not toolchain.check_driver(13).fix


@pytest.mark.parametrize("compiler", [None, "no-such-cc", "false"])
def test_a_missing_or_broken_compiler_fails_with_its_fix(gpu, monkeypatch, tmp_path, compiler):
    gpu()
    monkeypatch.setenv(*(("CC", compiler) if compiler else ("PATH", str(tmp_path))))
    (name, text), *others = failures().items()
    assert (name, others) == ("C compiler", [])
    assert "Install gcc (build-essential on Debian and Ubuntu), or set CC" in text


def test_missing_headers_fail_with_their_package(gpu, monkeypatch, tmp_path):
    gpu()
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda *_: str(tmp_path))
    assert f"python{sysconfig.get_python_version()}-dev on Debian" in failures()["Python.h"]


@pytest.mark.skipif(not shutil.which("gcc") or toolchain.check_headers().fix != "", reason="needs gcc and Python.h")
def test_a_gpu_that_torch_cannot_see_fails_and_the_text_has_the_fix(gpu, monkeypatch):
    gpu()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    done = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    assert done.exit_code == 1
    assert [line.split()[1] for line in done.stdout.splitlines() if line.startswith("failed")] == ["GPUs"]
    assert "Fix: Check CUDA_VISIBLE_DEVICES" in done.stdout
    assert "GRPO_VLLM=cuda bin/setup" in done.stdout


@needs_vllm
@pytest.mark.parametrize(("release", "found"), [(None, "off without nvcc"), (12, "is of CUDA 12"), (13, "may use it")])
def test_flashinfer_is_judged_by_its_nvcc(monkeypatch, tmp_path, release, found):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if release:
        (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
        nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}.0")
        nvcc.chmod(0o755)
    assert found in doctor._flashinfer(13).found


def test_a_run_that_fails_gives_its_error(monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "trial_settings", lambda *_: {"object-store": ["rollout.group_size=1"]})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    text = failures()["run over object-store"]
    assert "rollout.group_size: with 1" in text
    assert "install.md" in text


@pytest.mark.parametrize(("gpus", "transports"), [(1, 2), (2, 3), (8, 3)])
def test_the_runs_for_gpus_are_planned_as_they_are_meant(tmp_path, gpus, transports):
    path, settings = write_task(tmp_path, TINY, 4, 70), trials.trial_settings(gpus, "vllm")
    assert len(settings) == transports
    for transport, overrides in settings.items():
        config = load_config(path, [f"sync.transport={transport}", *overrides])
        with start_user_code(config) as code:
            spec = make_plan(config, code, training=True, hypothetical=parse_gpus(f"{gpus}x24")).engine_spec
        assert (spec.transport, bool(spec.turns)) == (transport, transport == "cuda-ipc")


@pytest.mark.parametrize(("driver", "advice"), [("550.54.15", "Upgrade the driver"), ("580.65.06", "Install gcc")])
def test_a_run_names_the_same_faults_before_it_starts(gpu, monkeypatch, tiny, tmp_path, driver, advice):
    gpu(driver)
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(machines, "this_machine", lambda: parse_gpus("1x80")[0])
    monkeypatch.setattr(machines, "why_no_vllm", lambda _: None)
    with pytest.raises(grpo.InputError, match=advice):
        plan_for(tiny_config(tiny(), tmp_path))


def test_a_run_on_a_cluster_names_the_node_that_has_the_fault(gpu, monkeypatch, tiny, tmp_path):
    plan = plan_for(tiny_config(tiny(), tmp_path))
    node = replace(parse_gpus("1x80")[0], name="10.0.0.2", node="id")
    plan = replace(plan, engine="vllm", placement=replace(plan.placement, device="cuda", machines=[node]))
    gpu("550.54.15")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(checks, "check_nodes", lambda *_: None)
    monkeypatch.setattr(checks, "on_each_node", lambda nodes, function, _: [function() for _ in nodes])
    with pytest.raises(grpo.InputError, match=r"On the node 10\.0\.0\.2: The NVIDIA driver is 550"):
        checks.check_shared(plan, None)
