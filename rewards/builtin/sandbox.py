"""Running a model's program inside bubblewrap. It sees Python's standard library, and nothing else of this machine."""

import json
import marshal
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewards.builtin.judge import FAILED, PASSED, Job
from rewards.records import RewardSetupError

LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
# Passes only if the process limit holds, which it does not for the machine's real root.
_PROBE = """
import resource, threading, time
threading.stack_size(2**16)
resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
try:
    threading.Thread(target=time.sleep, args=(0,)).start()
except RuntimeError:
    print("limited")
"""


@dataclass(frozen=True)
class Limits:
    time_limit: float
    memory_limit_mib: int
    process_limit: int
    output_limit_mib: int


@dataclass(frozen=True)
class Run:
    passed: bool  # the test did; or, without one, the program ended well
    output: str


class SandboxError(Exception):
    """The sandbox itself did not start."""


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise RewardSetupError(
                "it runs a model's programs only inside bubblewrap, which is not installed. On Linux, install it with "
                "`apt install bubblewrap`, or from conda-forge"
            )
        # Root stays root in a user namespace, where no process limit binds it, so it takes a user of no one's instead.
        for self.user in [None, *[2**30 + os.getpid()] * (os.geteuid() == 0)]:
            self.command = _command(bwrap, limits, self.user is not None)
            try:
                if self.run({"program": _PROBE}, time_limit=30).output.strip() == "limited":
                    return
                problem = "the limit on processes does not hold"
            except SandboxError as error:
                problem = str(error)
        raise RewardSetupError(
            f"bubblewrap cannot make a sandbox here: {problem}\nIt needs user namespaces. On Ubuntu, allow them for "
            "bwrap in AppArmor; in a container, allow them in its seccomp profile"
        )

    def run(self, task: Job, *, stdin: str = "", time_limit: float | None = None) -> Run:
        rules = vars(self.limits) | {"time_limit": time_limit or self.limits.time_limit, "user": self.user}
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as job:
            given.write(stdin.encode(errors="replace"))
            job.write(marshal.dumps(dict[str, Any](task)))
            given.seek(0)
            job.seek(0)
            done = subprocess.run(
                [*self.command, json.dumps(rules), str(job.fileno())],
                stdin=given,
                stdout=output,
                stderr=subprocess.PIPE,  # the judge's alone
                pass_fds=[job.fileno()],
                env={},
            )
            if done.returncode not in (PASSED, FAILED) and done.returncode < 128:  # above that, a limit's signal
                raise SandboxError(done.stderr.decode(errors="replace").strip() or f"status {done.returncode}")
            output.seek(0)
            return Run(done.returncode == PASSED, output.read().decode(errors="replace"))


def _command(bwrap: str, limits: Limits, changes_user: bool) -> list[str]:
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))  # not the virtual environment's
    own = [os.path.join(os.path.realpath(sys.base_prefix), name) for name in dict.fromkeys(["lib", sys.platlibdir])]
    command = [bwrap, "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    command += ["--as-pid-1", "--die-with-parent", "--hostname", "sandbox", "--cap-drop", "ALL"]
    command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if changes_user else ["--unshare-user"]
    # Before 0.7, bubblewrap cannot limit the size of a folder, so there the program has none to write in.
    if "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout:
        command += ["--perms", "1777", "--size", str(limits.output_limit_mib * 2**20), "--tmpfs", "/tmp"]
    for path in filter(os.path.exists, [*LIBRARIES, *own, python]):
        command += [word for parent in reversed(Path(path).parents[:-1]) for word in ("--dir", str(parent))]
        command += ["--ro-bind", path, path]
    for name in ("judge.py", "remote.py"):
        command += ["--dir", "/judge", "--ro-bind", str(Path(__file__).with_name(name)), f"/judge/{name}"]
    # There is no /proc, through which the program could reach the judge's memory and files.
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--dir", "/tmp", "--remount-ro", "/", "--chdir", "/tmp"]
    environment = {"HOME": "/tmp", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "LD_LIBRARY_PATH": own[0]}
    command += [word for name, value in environment.items() for word in ("--setenv", name, value)]
    return [*command, python, "-S", "-s", "-B", "/judge/judge.py"]
