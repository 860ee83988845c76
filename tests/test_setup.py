"""bin/setup: what it would install, and what it refuses before any download."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

from grpo.preflight.toolchain import PINNED_CUDA
from tests.support.machines import with_gpu
from tests.support.runs import ROOT, USERS_ENVIRONMENT

SETUP = runpy.run_path(str(ROOT / "bin" / "setup"))
needs_uv = pytest.mark.skipif(not SETUP["UV"].exists(), reason="needs the environment of bin/setup")


@pytest.fixture(scope="module")
def uv_environment():
    return SETUP["uv_environment"]() | {"UV_HTTP_RETRIES": "1"}


def pins(text):
    return set(re.findall(r"^([\w-]+)={2,3}(\S+)", text, re.MULTILINE))


def resolved(build, python, environment):
    """It reads the index's lists of requirements, and installs nothing."""
    arguments = [word for word in SETUP["requirements"](build) if word != "-r"]
    target = ["--python-version", python, "--python-platform", "x86_64-manylinux_2_35", "--python", sys.executable]
    command = [SETUP["UV"], "pip", "compile", "--quiet", *arguments, *target]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if "error sending request" in done.stderr:
        pytest.skip("the package index cannot be reached")
    assert done.returncode == 0, done.stderr
    return dict(pins(done.stdout))


@needs_uv
@pytest.mark.parametrize("python", SETUP["PYTHONS"])
@pytest.mark.parametrize("build", SETUP["BUILDS"])
def test_each_build_resolves_to_its_pins_on_each_python(uv_environment, build, python):
    found = {(name, version.partition("+")[0]) for name, version in resolved(build, python, uv_environment).items()}
    unpinned = {name for name, _ in found - pins((ROOT / "requirements" / f"{build}.txt").read_text())}
    assert unpinned <= {"intel-cmplr-lib-ur"}  # which intel-openmp pins itself, in its wheel for Linux


@needs_uv
def test_the_cuda_build_takes_no_wheel_that_is_for_a_cpu(uv_environment, tmp_path):
    pinned = dict(pins((ROOT / "requirements" / "cuda.txt").read_text()))
    names = ("torch", "torchvision", "torchaudio", "vllm")
    for name in names:
        version = f"{pinned[name]}+cpu"
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
    environment = uv_environment | {"UV_FIND_LINKS": str(tmp_path)}
    assert resolved("cpu", "3.12", environment)["torch"].endswith("+cpu")  # so they are on offer
    found = resolved("cuda", "3.12", environment)
    assert [found[name] for name in names] == [pinned[name] for name in names]
    assert found["cuda-toolkit"].startswith(f"{PINNED_CUDA}.")


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA build is for Linux")
@pytest.mark.parametrize(
    ("driver", "variables", "advice"),
    [("550.54.15", {}, "needs 580 or later. Upgrade the driver"), ("580.65.06", {"CC": "no-cc"}, "Install gcc")],
)
def test_what_a_gpu_lacks_is_named_before_anything_is_installed(tmp_path, driver, variables, advice):
    clone = tmp_path / "clone"
    for name in ("bin/setup", "grpo/preflight/toolchain.py"):
        (clone / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, clone / name)
    path = os.pathsep.join([os.path.dirname(sys.executable), with_gpu(tmp_path, driver)])
    environment = USERS_ENVIRONMENT | variables | {"PATH": path, "GRPO_VLLM": "", "PIP_NO_INDEX": "1"}
    done = subprocess.run([clone / "bin" / "setup"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert advice in done.stderr
    assert not (clone / ".venv").exists()
