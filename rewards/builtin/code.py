"""The `code` reward: runs the completion's Python against its row's tests, inside bubblewrap.

`code_tests` reads the tests, `code_needs` says what they rely on, and `code_source` puts the program together. The
files `sandbox_*.py` are what runs inside the sandbox.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rewards.builtin.code_needs import check_asked_for, find_helpers, hidden_changes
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
from rewards.builtin.sandbox import Sandbox
from rewards.builtin.sandbox_main import Job
from rewards.records import RewardSetupError, find_column


class Code:
    gold_advice = (
        "Tests are Python that asserts, or inputs with outputs that are not empty. If they are in another column, name "
        "it in the reward's tests_field, and list what they import beyond the standard library in its `packages`. "
        "Their helpers must be in some column, and a check(candidate) needs an `entry_point`."
    )

    def __init__(self, tests_field: str, partial: bool, packages: Sequence[str] = (), **limits: Any) -> None:
        self.gold, self.partial, self.packages = tests_field, partial, packages
        self.sandbox = Sandbox(limits, packages=packages)
        for name in packages:
            if not self.sandbox.run({"program": f"import {name}"}, time_limit=60).passed:
                raise RewardSetupError(
                    f"{name} cannot be imported in the sandbox. It may need a higher memory_limit_mib"
                )

    def __call__(
        self, without_reasoning: str, prompt: Any = None, all_columns: Mapping[str, Any] = {}, **columns: Any
    ) -> float | None:
        tests, jobs = self._read(without_reasoning, prompt, {**columns, **all_columns})
        if not tests:
            return None
        if not without_reasoning.strip():
            return 0.0
        passes = map(self._passes, tests, jobs)
        return sum(passes) / len(tests) if self.partial else all(passes)

    def readable(self, row: tuple[Any, dict[str, Any]]) -> bool:
        try:
            return bool(self._read("", *row)[0])
        except ValueError:
            return False

    def _read(self, answer: str, prompt: Any, columns: dict[str, Any]) -> tuple[list[Test], list[Job]]:
        def take(name: str) -> Any:
            return columns.pop(find_column(name, columns) or "", None)

        gold, name = take(self.gold), function_named(columns)
        tests = read_tests(gold, name, self.packages) or read_tests(gold, None, self.packages)
        setup = "".join(f"{_text(take(column))}\n" for column in ("test_imports", "test_setup_code")).lstrip()
        tests = [setup + test if isinstance(test, str) else test for test in tests]
        question, entry_point = f"{_text(prompt)}\n{_text(take('starter_code'))}", _text(take("entry_point")) or name
        others = [text for column, text in columns.items() if isinstance(text, str) and column != "completion"]
        return tests, _jobs(tests, answer, question, entry_point, others)

    def _passes(self, test: Test, job: Job) -> bool:
        if not isinstance(test, StdioTest):
            return self.sandbox.run(job).passed
        run = self.sandbox.run(job, stdin=test.stdin)  # the expected output never enters the sandbox
        return run.passed and _lines(run.output) == _lines(test.expected)


def _jobs(tests: list[Test], answer: str, prompt: str, entry_point: str | None, others: list[str]) -> list[Job]:
    """What the sandbox is to do for each test. `others` are the texts of the row's other columns."""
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
    entry = entry_point and re.split(r"\W", entry_point)[0]
    given = find_helpers(scripts, given, entry, prompt, others) + given
    tested = names_under_test(scripts, given, entry, prompt)
    check_asked_for(scripts, tested, entry, prompt)
    tested |= called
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

    for_scripts["methods"] = [name for name in dir(str) if re.search(rf"[.`]{name}\b|\b{name}(?:\(| method)", prompt)]

    def job(test: Test) -> Job:
        if isinstance(test, StdioTest):
            return {"program": program}
        if isinstance(test, CallTest):
            return {**common, "call": (test.name or function, test.arguments, test.accepted)}
        return {**common, **for_scripts, "test": test, "hidden_changes": hidden_changes(test, tested)}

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
