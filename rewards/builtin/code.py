"""The `code` reward: runs the completion's Python against its row's tests, inside bubblewrap.

The program sees Python's standard library, and nothing else of this machine. `code_tests` reads the tests, and
`code_source` puts the program together. `sandbox_main` and `sandbox_rpc` are what runs inside the sandbox.
"""

import ast
import json
import marshal
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rewards.builtin.code_source import (
    Definition,
    find_program,
    imports_for_program,
    imports_for_test,
    names_under_test,
    read_definitions,
    write_program,
)
from rewards.builtin.code_tests import CallTest, StdioTest, Test, function_named, read_tests
from rewards.builtin.final_answer import answer_part
from rewards.builtin.sandbox_main import FAILED, PASSED, Job
from rewards.compat import base_interpreter
from rewards.records import RewardSetupError, find_column

LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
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


class Code:
    gold_advice = (
        "Tests are Python that asserts and needs only the standard library, or inputs with outputs that are not empty. "
        "If they are in another column, name it in the reward's tests_field."
    )

    def __init__(self, tests_field: str, partial: bool, **limits: Any) -> None:
        self.gold, self.partial = tests_field, partial
        self.sandbox = Sandbox(limits)

    def __call__(
        self,
        completion: str,
        prompt: Any = None,
        rendered_prompt: str = "",
        entry_point: str | None = None,
        starter_code: str | None = None,
        **columns: Any,
    ) -> float | None:
        gold, name = columns.get(find_column(self.gold, columns) or ""), function_named(columns)
        tests = read_tests(gold, name) or read_tests(gold)
        if not tests:
            return None
        setup = "".join(f"{_text(columns.get(column))}\n" for column in ("test_imports", "test_setup_code")).lstrip()
        tests = [setup + test if isinstance(test, str) else test for test in tests]
        answer = answer_part(completion, rendered_prompt) or ""
        jobs = _jobs(tests, answer, f"{_text(prompt)}\n{_text(starter_code)}", entry_point or name)
        if not answer.strip():
            return 0.0
        passes = map(self._passes, tests, jobs)
        return sum(passes) / len(tests) if self.partial else all(passes)

    def readable(self, gold: Any) -> bool:
        return bool(read_tests(gold))

    def _passes(self, test: Test, job: Job) -> bool:
        if not isinstance(test, StdioTest):
            return self.sandbox.run(job).passed
        run = self.sandbox.run(job, stdin=test.stdin)  # the expected output never enters the sandbox
        return run.passed and _lines(run.output) == _lines(test.expected)


def _jobs(tests: list[Test], answer: str, prompt: str, entry_point: str | None) -> list[Job]:
    """What the sandbox is to do for each test."""
    if all(isinstance(test, StdioTest) for test in tests):
        return [{"program": find_program(answer)}] * len(tests)
    given = read_definitions(prompt)
    scripts = [test for test in tests if isinstance(test, str)]
    calls = [test for test in tests if isinstance(test, CallTest)]
    if any(re.search(r"^def check\(", s, re.M) and s.count("check(") == 1 for s in scripts):
        entry_point = entry_point or _only_stub(given, "the test defines check(candidate) and never calls it")
    if not all(call.name for call in calls):
        entry_point = entry_point or _only_stub(given, "the test is a call and names no function")
    function = (entry_point or "").rpartition(".")[2]  # it may be `Solution().method`
    called = {call.name or function for call in calls}
    tested = names_under_test(scripts, given, entry_point and re.split(r"\W", entry_point)[0], prompt) | called
    tested |= {"Solution"} if calls else set()

    kept = [definition for definition in given if not definition.names & tested]
    program = write_program(answer, [d for d in given if d.names & tested], tested | {function} - {""})
    common: Job = {"program": program, "prelude": [definition.source for definition in kept]}
    if "Solution" in tested:
        common["program_imports"] = imports_for_program("\n".join([*common["prelude"], program]))
    copied = [definition for definition in kept if definition.copyable]
    test_setup = imports_for_test("\n".join([*scripts, *common["prelude"]]), tested) + [d.source for d in copied]
    shared = [d.node.name for d in copied if isinstance(d.node, ast.FunctionDef | ast.ClassDef)]
    for_scripts: Job = {"entry_point": entry_point, "tested": list(tested), "test_setup": test_setup, "shared": shared}

    def job(test: Test) -> Job:
        if isinstance(test, StdioTest):
            return {"program": program}
        if isinstance(test, CallTest):
            return {**common, "call": (test.name or function, test.arguments, test.accepted)}
        return {**common, **for_scripts, "test": test}

    return [job(test) for test in tests]


def _only_stub(given: list[Definition], fault: str) -> str:
    """The one function that the prompt leaves to be written."""
    stubs = {
        f"{d.node.name}().{stub.name}" if isinstance(d.node, ast.ClassDef) else stub.name
        for d in given
        for stub in d.stubs
    }
    if len(stubs) != 1:
        raise ValueError(f"{fault}. Give the row an entry_point")
    return stubs.pop()


def _text(value: Any) -> str:
    """The text in a cell that holds a text, a list of lines or a list of messages."""
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if isinstance(value, dict):
        return _text(value.get("content") or value.get("text"))
    return value if isinstance(value, str) else ""


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


class JobResult(NamedTuple):
    passed: bool  # whether the test passed or, if there is none, the program ended with status 0
    output: str


class SandboxError(Exception):
    """The sandbox itself did not start."""


class Sandbox:
    """Runs each job in a new bubblewrap container. It tries one at once, so that a run fails at its start."""

    def __init__(self, limits: dict[str, Any]) -> None:
        self.limits = limits  # the reward's settings for time, memory, processes and output
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise RewardSetupError(
                "it runs a model's programs only inside bubblewrap, which is not installed. On Linux, install it with "
                "`apt install bubblewrap`, or from conda-forge"
            )
        # Root stays root in a user namespace, where no process limit binds it. It falls back on an unused user id.
        for changes_user in [False, True] if os.geteuid() == 0 else [False]:
            self.changes_user = changes_user
            self.command = _command(bwrap, limits["output_limit_mib"], changes_user)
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
        # A forked process needs a user of its own, as the limit on processes counts all of a user's.
        user = 2**30 + os.getpid() if self.changes_user else None
        rules = self.limits | {"time_limit": time_limit or self.limits["time_limit"], "user": user}
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as job:
            given.write(stdin.encode(errors="replace"))
            job.write(marshal.dumps(dict[str, Any](task)))
            given.seek(0)
            job.seek(0)
            done = subprocess.run(
                [*self.command, json.dumps(rules), str(job.fileno())],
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


def _command(bwrap: str, output_limit_mib: int, changes_user: bool) -> list[str]:
    python = base_interpreter()
    prefix = os.path.realpath(sys.base_prefix)
    python_libs = [os.path.join(prefix, name) for name in dict.fromkeys(["lib", sys.platlibdir])]
    command = [bwrap, "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    command += ["--as-pid-1", "--die-with-parent", "--hostname", "sandbox", "--cap-drop", "ALL"]
    command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if changes_user else ["--unshare-user"]
    # Before 0.7, bubblewrap cannot limit the size of a folder, so there the program has none to write in.
    if "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout:
        command += ["--perms", "1777", "--size", str(output_limit_mib * 2**20), "--tmpfs", "/tmp"]
    for path in filter(os.path.exists, [*LIBRARIES, *python_libs, python]):
        command += [word for parent in reversed(Path(path).parents[:-1]) for word in ("--dir", str(parent))]
        command += ["--ro-bind", path, path]
    for name in ("sandbox_main.py", "sandbox_rpc.py"):
        command += ["--dir", "/sandbox", "--ro-bind", str(Path(__file__).with_name(name)), f"/sandbox/{name}"]
    # There is no /proc, through which the program could reach the test's memory and files.
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--dir", "/tmp", "--remount-ro", "/", "--chdir", "/tmp"]
    environment = {"HOME": "/tmp", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "LD_LIBRARY_PATH": python_libs[0]}
    command += [word for name, value in environment.items() for word in ("--setenv", name, value)]
    return [*command, python, "-S", "-s", "-B", "/sandbox/sandbox_main.py"]
