"""The first process in the sandbox. It starts the model's program as a second one, and runs the test against that.

The verdict is this process's exit status, which the program has no way to set. The test is read only after the
program's process has split off, so the program cannot find it in its memory either.
"""

import ast
import builtins
import ctypes
import importlib
import json
import math
import os
import resource
import signal
import site
import sys
import types
from typing import Any, NoReturn

PASSED, FAILED = 42, 43
PR_SET_PDEATHSIG, PR_SET_DUMPABLE = 1, 4


def main(rules: dict[str, Any], job_file: int) -> NoReturn:
    remote = importlib.import_module("remote")  # beside this file, in the sandbox
    _confine(rules)
    to_program, to_judge = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        for descriptor in (job_file, to_program[1], to_judge[0]):
            os.close(descriptor)
        _be_the_program(remote.Channel(to_program[0], to_judge[1]), remote.serve)
    os.close(to_program[0])
    os.close(to_judge[1])
    signal.signal(signal.SIGALRM, lambda *_: os._exit(FAILED))  # all else in the sandbox ends with this process
    signal.setitimer(signal.ITIMER_REAL, rules["time_limit"])
    with open(job_file) as file:
        job = json.load(file)
    try:
        channel = remote.Channel(to_judge[0], to_program[1])
        channel.send([job["program"], job["test"] is not None])
        if job["test"] is None:
            passed = os.waitpid(child, 0)[1] == 0
        else:
            passed = _run_test(job["test"], job["entry_point"], remote.Program(channel, lambda: os._exit(FAILED)))
    except BaseException:  # a failed assertion, or whatever the program's answers led to
        passed = False
    os._exit(PASSED if passed else FAILED)


def _confine(rules: dict[str, Any]) -> None:
    if user := rules["user"]:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    prctl = ctypes.CDLL(None).prctl
    # The first is lost with a change of user. The second keeps a debugger out of this process.
    if prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0) or prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl failed")
    limits = {
        resource.RLIMIT_AS: rules["memory_limit_mib"] * 2**20,
        resource.RLIMIT_NPROC: rules["process_limit"] + 1,
        resource.RLIMIT_FSIZE: rules["output_limit_mib"] * 2**20,
        resource.RLIMIT_CPU: math.ceil(rules["time_limit"]) + 1,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)


def _be_the_program(channel: Any, serve: Any) -> NoReturn:
    os.setsid()  # or a signal to its group would reach processes outside
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    site.setquit()
    sys.argv[1:] = []
    source, tested = channel.receive()
    # Under test it is imported, so that its `if __name__ == "__main__"` does not run.
    module = types.ModuleType("solution" if tested else "__main__")
    sys.modules[module.__name__] = module
    exec(compile(source, "solution.py", "exec"), vars(module))
    if tested:
        serve(channel, vars(module))
    sys.exit(0)


def _run_test(source: str, entry_point: str | None, program: Any) -> bool:
    tree = ast.parse(source)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    dotted = {getattr(node.value, "id", None) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    # The program supplies the names that the test lacks, but never a built-in or a standard module.
    modules = (used & dotted & sys.stdlib_module_names) - {entry_point}
    scope: dict[str, Any] = {"__name__": "__main__", "isclose": math.isclose}
    for name in modules:
        scope[name] = importlib.import_module(name)
    for name in ((used - modules - {*scope, *dir(builtins)}) | {entry_point}) & program.names:
        scope[str(name)] = program.get(name)
    solution = sys.modules["solution"] = types.ModuleType("solution")
    solution.__getattr__ = program.get  # type: ignore[method-assign]
    solution.__all__ = sorted(program.names & used - modules - set(dir(builtins)))  # type: ignore[attr-defined]
    if "unittest" in source:
        vars(importlib.import_module("unittest"))["main"] = lambda *_, **__: None  # its cases are run below
    asserted = _count_assertions(tree, scope)
    exec(compile(tree, "test.py", "exec"), scope)

    defined = {node.name: scope[node.name] for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    if "check" in defined and entry_point and "check" not in used:  # HumanEval's layout
        defined["check"](program.get(entry_point))
    for name, found in defined.items():
        if "unittest" in sys.modules and isinstance(found, type) and hasattr(found, "assertEqual"):
            unittest = sys.modules["unittest"]
            result = unittest.defaultTestLoader.loadTestsFromTestCase(found).run(unittest.TestResult())
            assert result.wasSuccessful()
            asserted += [True] * result.testsRun
        elif isinstance(found, type):
            for method in [method for method in dir(found) if name.startswith("Test") and method.startswith("test")]:
                case = found()
                getattr(case, "setup_method", lambda: None)()
                getattr(case, method)()
        elif name.startswith("test") and not (name in used and found.__code__.co_argcount):  # or it is a helper
            found()
    return bool(asserted) and program.was_used


def _count_assertions(tree: ast.Module, scope: dict[str, Any]) -> list[bool]:
    """A list that grows with each `assert` that runs, as a test that never reaches one has shown nothing."""
    asserted: list[bool] = []
    scope["_asserted"] = lambda value: asserted.append(True) or value  # type: ignore[func-returns-value]
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    for node in statements:
        node.test = ast.Call(ast.Name("_asserted", ast.Load()), [node.test], [])
    ast.fix_missing_locations(tree)
    return asserted if statements or "unittest" in ast.dump(tree) else [True]  # it checks by `raise`


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
