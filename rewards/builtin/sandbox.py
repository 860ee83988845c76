"""Starts bubblewrap sandboxes, in which what a model has written may run. They see Python, and nothing else here."""

import contextlib
import json
import marshal
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from rewards.builtin.sandbox_main import FAILED, PASSED, Job
from rewards.compat import base_interpreter
from rewards.records import RewardSetupError

LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
SCRIPTS = ("sandbox_main.py", "sandbox_rpc.py", "sandbox_values.py", "sandbox_gym.py")
# Passes only if the process limit holds, which it does not for the machine's real root.
_LIMIT_CHECK = """
import resource, threading, time
threading.stack_size(2**16)
resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
try:
    threading.Thread(target=time.sleep, args=(0,)).start()
except RuntimeError:
    print("limited")
"""


class JobResult(NamedTuple):
    passed: bool  # whether the test passed or, if there is none, the program ended with status 0
    output: str


class SandboxError(Exception):
    """The sandbox itself did not start."""


class Sandbox:
    """Runs each job in a new bubblewrap container. It tries one at once, so that a run fails at its start."""

    def __init__(self, limits: dict[str, Any], folders: Sequence[str] = (), packages: Sequence[str] = ()) -> None:
        """The sandbox may also read the `folders`, and import the installed `packages`."""
        self.limits = limits  # the reward's settings for time, memory, processes and output
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise RewardSetupError(
                "it runs what a model writes only inside bubblewrap, which is not installed. On Linux, install it with "
                "`apt install bubblewrap`, or from conda-forge"
            )
        files = _package_files(packages)
        # Root stays root in a user namespace, where no process limit binds it. It falls back on an unused user id.
        for changes_user in [False, True] if os.geteuid() == 0 else [False]:
            self.changes_user = changes_user
            self.command = _command(bwrap, limits["output_limit_mib"], changes_user, folders, files)
            try:
                if self.run({"program": _LIMIT_CHECK}, time_limit=30).output.strip() == "limited":
                    return
                problem = "the limit on processes does not hold"
            except SandboxError as error:
                problem = str(error)
        raise RewardSetupError(
            f"bubblewrap cannot make a sandbox here: {problem}\nIt needs user namespaces. On Ubuntu, allow them for "
            "bwrap in AppArmor; in a container, allow them in its seccomp profile"
        )

    def run(self, task: Job, *, stdin: str = "", time_limit: float | None = None) -> JobResult:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as job:
            given.write(stdin.encode(errors="replace"))
            job.write(marshal.dumps(dict[str, Any](task)))
            given.seek(0)
            job.seek(0)
            done = subprocess.run(
                [*self._running("sandbox_main.py", time_limit), str(job.fileno())],
                stdin=given,
                stdout=output,
                stderr=subprocess.PIPE,  # the program's own stderr is discarded
                pass_fds=[job.fileno()],
                env={},
            )
            if done.returncode not in (PASSED, FAILED) and done.returncode < 128:  # above that, a limit's signal
                raise SandboxError(done.stderr.decode(errors="replace").strip() or f"status {done.returncode}")
            output.seek(0)
            return JobResult(done.returncode == PASSED, output.read().decode(errors="replace"))

    def start(self, script: str) -> subprocess.Popen[bytes]:
        """Starts one of `SCRIPTS` in a sandbox that lasts until its stdin is closed, or this process ends."""
        return subprocess.Popen(self._running(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={})

    def _running(self, script: str, time_limit: float | None = None) -> list[str]:
        # A forked process needs a user of its own, as the limit on processes counts all of a user's.
        user = 2**30 + os.getpid() if self.changes_user else None
        rules = self.limits | {"time_limit": time_limit or self.limits["time_limit"], "user": user}
        return [*self.command, f"/sandbox/{script}", json.dumps(rules)]


def _package_files(modules: Sequence[str]) -> set[Path]:
    """The top-level files and folders of the distributions that have these modules, and of those that they require."""
    offered = metadata.packages_distributions() if modules else {}
    if missing := [module for module in modules if module not in offered]:
        raise RewardSetupError(
            f"`packages` has {missing[0]}, which cannot be imported. Install it, or use its import name"
        )
    found, waiting, seen = set[Path](), [name for module in modules for name in offered[module]], set[str]()
    while waiting:
        with contextlib.suppress(metadata.PackageNotFoundError):
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                package = metadata.distribution(name)
                tops = {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}
                found |= {Path(str(package.locate_file(top))) for top in tops}
                waiting += [re.split(r"[^\w.-]", need)[0] for need in package.requires or [] if "extra ==" not in need]
    return found


def _command(
    bwrap: str, output_limit_mib: int, changes_user: bool, folders: Sequence[str], files: set[Path]
) -> list[str]:
    python = base_interpreter()
    prefix = os.path.realpath(sys.base_prefix)
    python_libs = [os.path.join(prefix, name) for name in dict.fromkeys(["lib", sys.platlibdir])]
    command = [bwrap, "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    command += ["--as-pid-1", "--die-with-parent", "--hostname", "sandbox", "--cap-drop", "ALL"]
    command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if changes_user else ["--unshare-user"]
    # Before 0.7, bubblewrap cannot limit the size of a folder, so there the program has none to write in.
    if "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout:
        command += ["--perms", "1777", "--size", str(output_limit_mib * 2**20), "--tmpfs", "/tmp"]
    for path in filter(os.path.exists, [*LIBRARIES, *python_libs, python, *folders]):
        command += [word for parent in reversed(Path(path).parents[:-1]) for word in ("--dir", str(parent))]
        command += ["--ro-bind", path, path]
    for file in [*files, *map(Path(__file__).with_name, SCRIPTS)]:  # Python imports from the script's folder
        command += ["--dir", "/sandbox", "--ro-bind", str(file), f"/sandbox/{file.name}"]
    # There is no /proc, through which the program could reach the test's memory and files.
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--dir", "/tmp", "--remount-ro", "/", "--chdir", "/tmp"]
    environment = {"HOME": "/tmp", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "LD_LIBRARY_PATH": python_libs[0]}
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    command += [word for name, value in environment.items() for word in ("--setenv", name, value)]
    return [*command, python, "-S", "-s", "-B"]
