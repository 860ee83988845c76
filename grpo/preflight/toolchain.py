"""What vLLM needs on a GPU that pip cannot install: a recent driver, a C compiler and Python's headers.

bin/setup runs this file before it downloads anything, so it imports only the standard library.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from typing import NamedTuple

# By CUDA's major version: the oldest driver that runs it, and the oldest compute capability that it has code for.
OLDEST = {12: (525, 5.0), 13: (580, 7.5)}
PINNED_CUDA = 13  # that of requirements/cuda.txt
ON_THE_CPU = "To train on the CPU instead, set CUDA_VISIBLE_DEVICES= and, in a clone, GRPO_VLLM=cpu."
SECONDS = 60


class Finding(NamedTuple):
    name: str
    found: str
    fix: str = ""  # empty if nothing is wrong


def ask_driver(field: str) -> list[str]:
    """One of nvidia-smi's fields, for each GPU. Without a driver that answers, there are none."""
    done = run("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    return [] if done.returncode else done.stdout.strip().splitlines()


def has_visible_gpu() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and bool(ask_driver("driver_version"))


def check_driver(cuda: int) -> Finding:
    """For a machine with a GPU, and a build of torch for that major version of CUDA."""
    driver, capability = OLDEST.get(cuda, (0, 0))
    version = ask_driver("driver_version")[0]
    # Some may be hidden, or only drive a screen, so the newest GPU decides.
    newest = max((float(text) for text in ask_driver("compute_cap") if re.fullmatch(r"\d+\.\d", text)), default=None)
    if newest and newest < capability:
        found = f"The GPU has compute capability {newest}, and CUDA {cuda} needs {capability} or more."
        return Finding("driver", found, f"Use a newer GPU. {ON_THE_CPU}")
    if (major := re.search(r"\d+(?=\.\d)", version)) and int(major[0]) < driver and _cuda_of_library() < cuda:
        return Finding(
            "driver",
            f"The NVIDIA driver is {version}, and CUDA {cuda} needs {driver} or later.",
            f"Upgrade the driver. On a data-centre GPU you can instead install NVIDIA's cuda-compat-{cuda}-0, and put "
            f"its folder first on LD_LIBRARY_PATH. {ON_THE_CPU}",
        )
    return Finding("driver", f"{version}, which runs CUDA {cuda}")


def check_compiler() -> Finding:
    """Triton builds a Python extension in C for vLLM's kernels at run time. This chooses the compiler as it does."""
    install = "Install gcc (build-essential on Debian and Ubuntu), or set CC to a C compiler."
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return Finding("C compiler", "Triton needs a C compiler, and neither gcc nor clang is on PATH.", install)
    done = run(compiler, "-shared", "-fPIC", "-o", os.devnull, "-x", "c", "-", source="#include <stdlib.h>\nint i;\n")
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        return Finding("C compiler", f"Triton needs a C compiler, and {compiler!r} does not work: {cause}", install)
    return Finding("C compiler", compiler)


def check_headers() -> Finding:
    folder, version = sysconfig.get_path("include", "posix_prefix"), sysconfig.get_python_version()
    if os.path.isfile(os.path.join(folder, "Python.h")):
        return Finding("Python.h", folder)
    fix = f"Install Python's headers: python{version}-dev on Debian and Ubuntu, or python{version}-devel on Red Hat."
    return Finding("Python.h", f"Triton needs Python.h, and {folder} does not have it.", fix)


def describe_faults(*findings: Finding) -> str:
    return "\n".join(f"{finding.found} {finding.fix}" for finding in findings if finding.fix)


def faults_for_vllm(cuda: int) -> str:
    """The causes and their fixes, or nothing. A machine without a GPU, such as a login node, has none."""
    if not ask_driver("driver_version"):
        return ""
    return describe_faults(check_driver(cuda), check_compiler(), check_headers())


def _cuda_of_library() -> int:
    """NVIDIA's compatibility package gives an old driver the library of a newer CUDA."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def run(*command: str, source: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


if __name__ == "__main__":
    sys.exit(faults_for_vllm(PINNED_CUDA) or None)
