"""The first process in the sandbox. It starts the model's program as a second one, and runs the test against that.

The verdict is this process's exit status, which the program has no way to set. The test is read only after the
program's process has been forked, so the program cannot find it in its memory either.

The sandbox holds no more of this package than the files `sandbox_*.py`, so they import none of it.
"""

import __future__

import ast
import builtins
import contextlib
import ctypes
import importlib
import json
import marshal
import math
import os
import resource
import signal
import site
import sys
import types
from typing import Any, Literal, NoReturn, TypedDict

PASSED, FAILED = 42, 43
PR_SET_PDEATHSIG, PR_SET_DUMPABLE = 1, 4
WALL_TIME_FACTOR = 8  # the limit is on processor time, so that a busy machine fails no right program
TOLERANCE = 1e-6  # for a call that is to return a float
RECURSION_LIMIT = 50_000  # for a call, as in LiveCodeBench
HiddenChanges = Literal["none", "emptying", "all"]


class Job(TypedDict, total=False):
    """One program and one test of it. With neither `test` nor `call`, the program runs as a script."""

    program: str
    program_imports: list[str]  # imports that the program may take for granted
    prelude: list[str]  # the prompt's statements, which run before the program
    call: tuple[str, list[Any], list[Any]]  # a function, its arguments and the results that are right
    test: str
    entry_point: str | None
    tested: list[str]  # the names that are under test
    test_setup: list[str]  # the statements that run before the test, in its own process
    shared: list[str]  # the prompt's functions and classes, of which each process has its own
    methods: list[str]  # the methods that the prompt names
    hidden_changes: HiddenChanges  # those to its arguments that the test does not see


def main(limits: dict[str, Any], job_file: int) -> NoReturn:
    rpc = importlib.import_module("sandbox_rpc")  # beside this file, in the sandbox
    confine(limits)
    to_program, to_test = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        for descriptor in (job_file, to_program[1], to_test[0]):
            os.close(descriptor)
        signal.setitimer(signal.ITIMER_PROF, limits["time_limit"])  # if the program stops it, RLIMIT_CPU holds
        _run_program(rpc.Channel(to_program[0], to_test[1]), rpc.serve)
    os.close(to_program[0])
    os.close(to_test[1])
    for alarm in (signal.SIGALRM, signal.SIGPROF):
        signal.signal(alarm, lambda *_: os._exit(FAILED))  # all else in the sandbox ends with this process
    signal.setitimer(signal.ITIMER_PROF, limits["time_limit"])
    signal.setitimer(signal.ITIMER_REAL, limits["time_limit"] * WALL_TIME_FACTOR)
    with open(job_file, "rb") as file:
        job: Job = marshal.loads(file.read())
    try:
        channel = rpc.Channel(to_test[0], to_program[1])
        role = "call" if "call" in job else "test" if "test" in job else "script"
        channel.send([role, job["program"], *(job.get(key, []) for key in ("program_imports", "prelude", "shared"))])
        if role == "script":
            passed = os.waitpid(child, 0)[1] == 0
        else:
            scope: dict[str, Any] = {"__name__": "__main__"}
            _exec_each(job.get("test_setup", []), scope)
            program = rpc.Program(channel, lambda: os._exit(FAILED), dict(scope), job.get("shared", []))
            passed = _run_call(*job["call"], program) if role == "call" else _run_test(job, scope, program)
    except BaseException:  # a failed assertion, or whatever the program's answers led to
        passed = False
    os._exit(PASSED if passed else FAILED)


def confine(limits: dict[str, Any]) -> None:
    if user := limits["user"]:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    prctl = ctypes.CDLL(None).prctl
    # The first is lost with a change of user. The second keeps a debugger out of this process.
    if prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0) or prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl failed")
    rlimits = {
        resource.RLIMIT_AS: limits["memory_limit_mib"] * 2**20,
        resource.RLIMIT_NPROC: limits["process_limit"] + 1,
        resource.RLIMIT_FSIZE: limits["output_limit_mib"] * 2**20,
        resource.RLIMIT_CPU: math.ceil(limits["time_limit"]) + 1,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in rlimits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)


def _run_program(channel: Any, serve: Any) -> NoReturn:
    os.setsid()  # or a signal to its group would reach processes outside
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    site.setquit()
    sys.argv[1:] = []
    role, source, program_imports, prelude, shared = channel.receive()
    # Under test it is imported, so that its `if __name__ == "__main__"` does not run.
    module = types.ModuleType("__main__" if role == "script" else "solution")
    sys.modules[module.__name__] = module
    _exec_each(program_imports, vars(builtins))  # where none of them can stand in for a function that the program lacks
    _exec_each(prelude, vars(module))
    if role == "call":
        sys.setrecursionlimit(RECURSION_LIMIT)
    exec(compile(source, "solution.py", "exec"), vars(module))
    if role != "script":
        serve(channel, vars(module), shared)
    sys.exit(0)


def _exec_each(statements: list[str], scope: dict[str, Any]) -> None:
    """Skips those that fail, as a prompt may hold an example, or the import of a package that is not here."""
    for statement in statements:
        with contextlib.suppress(Exception):
            exec(compile(statement, "prompt.py", "exec", __future__.annotations.compiler_flag), scope)


def _run_call(name: str, arguments: list[Any], accepted: list[Any], program: Any) -> bool:
    method = getattr(program.get("Solution")(), name, None) if "Solution" in program.names else None
    result = (program.get(name) if method is None else method)(*arguments)
    return any(_same(result, expected) for expected in accepted)


def _same(result: Any, expected: Any) -> bool:
    """The expected value has been through JSON, which has no tuples, and only texts for keys."""
    if isinstance(result, list | tuple) and isinstance(expected, list | tuple):
        return len(result) == len(expected) and all(map(_same, result, expected))
    if isinstance(result, dict) and isinstance(expected, dict):
        if result.keys() != expected.keys():
            spelt = {key if isinstance(key, str) else json.dumps(key): item for key, item in result.items()}
            result = spelt if len(spelt) == len(result) else result
        return result.keys() == expected.keys() and all(_same(result[key], expected[key]) for key in expected)
    if isinstance(expected, float) and type(result) in (int, float):
        if expected.is_integer():  # in proportion, nothing is near 0, and a large number is near its neighbours
            return math.isclose(result, expected, rel_tol=1e-12, abs_tol=TOLERANCE)
        # LeetCode gives its results to five places.
        return math.isclose(result, expected, rel_tol=TOLERANCE) or round(result, 5) == expected
    return bool(result == expected)


def _run_test(job: Job, scope: dict[str, Any], program: Any) -> bool:
    source, entry_point, tested = job["test"], job["entry_point"], set(job["tested"])
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    dotted = {getattr(node.value, "id", None) for node in nodes if isinstance(node, ast.Attribute)}
    for name in (used & dotted & sys.stdlib_module_names) - tested - set(scope):
        scope[name] = importlib.import_module(name)
    for name in (tested | used - {*scope, *dir(builtins)}) & program.names:
        scope[name] = program.get(name)
    solution = sys.modules["solution"] = types.ModuleType("solution")
    solution.__getattr__ = program.get  # type: ignore[method-assign]
    solution.__all__ = sorted(tested & program.names)  # type: ignore[attr-defined]
    program.methods, program.hidden_changes = job["methods"], job["hidden_changes"]
    program.may_stop = "StopIteration" in used
    program.asks_both_ways = all(
        any(isinstance(node, kind) or getattr(node, "attr", "") == method for node in nodes)
        for kind, method in ((ast.In, "assertIn"), (ast.NotIn, "assertNotIn"))
    )
    if "unittest" in source:
        vars(importlib.import_module("unittest"))["main"] = lambda *_, **__: None  # its cases are run below
    asserted = _count_assertions(tree, scope)
    exec(compile(tree, "test.py", "exec"), scope)

    defined = {node.name: scope[node.name] for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    if "check" in defined and entry_point and "check" not in used:  # HumanEval's layout
        defined["check"](program.get(entry_point) if entry_point.isidentifier() else eval(entry_point, scope))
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
    statements = [node for node in statements if not isinstance(node.test, ast.Constant)]  # `assert False` is a raise
    for node in statements:
        node.test = ast.Call(ast.Name("_asserted", ast.Load()), [node.test], [])
    ast.fix_missing_locations(tree)
    return asserted if statements or "unittest" in ast.dump(tree) else [True]  # it checks by `raise`


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
