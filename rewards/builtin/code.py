"""The `code` reward: runs the completion's Python against its row's tests, in a sandbox."""

import ast
import contextlib
import json
import re
import sys
import textwrap
from typing import Any

from rewards.builtin.sandbox import Limits, Sandbox
from rewards.records import find_column

Test = str | tuple[str, str]  # Python that must run through, or an input and the output that it must give

_BLOCK = re.compile(r"^[ \t]*```[ \t]*([\w+-]*)[^\n]*\n(.*?)(?:```|\Z)", re.MULTILINE | re.DOTALL)


class Code:
    def __init__(self, tests_field: str, partial: bool, **limits: Any) -> None:
        self.gold, self.partial = tests_field, partial
        self.sandbox = Sandbox(Limits(**limits))

    def __call__(self, completion: str, entry_point: str | None = None, **columns: Any) -> float | None:
        tests = read_tests(columns.get(find_column(self.gold, columns) or ""))
        if not tests:
            return None
        scripts = [test for test in tests if isinstance(test, str)]
        if entry_point is None and any(re.search(r"^def check\(", s, re.M) and s.count("check(") == 1 for s in scripts):
            raise ValueError("the test defines check(candidate) and never calls it. Give the row an entry_point")
        program = find_program(completion, defining=bool(scripts))
        passes = (self._passes(program, test, entry_point) for test in tests)
        return sum(passes) / len(tests) if self.partial else all(passes)

    def readable(self, gold: Any) -> bool:
        return bool(read_tests(gold))

    def _passes(self, program: str, test: Test, entry_point: str | None) -> bool:
        if isinstance(test, str):
            return self.sandbox.run(program, test=test, entry_point=entry_point).passed
        run = self.sandbox.run(program, stdin=test[0])  # the expected output never enters the sandbox
        return run.passed and _lines(run.output) == _lines(test[1])


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def find_program(completion: str, defining: bool = False) -> str:
    """The last Python block after the reasoning, else the last block without a language, else all of it.

    `defining` passes over a block that defines nothing, such as an example of use.
    """
    rest = re.sub("</?answer>", "\n", completion.rpartition("</think>")[2])
    blocks = [(language.lower(), body) for language, body in _BLOCK.findall(rest)]
    blocks = [block for block in blocks if defining and re.search(r"\b(def|class|lambda)\b", block[1])] or blocks
    marked = [body for language, body in blocks if language in ("python", "python3", "py")]
    unmarked = [body for language, body in blocks if not language]
    return textwrap.dedent((marked or unmarked or [rest])[-1])


def read_tests(gold: Any) -> list[Test]:
    """Nothing, if any of them could not tell a right program from a wrong one."""
    if isinstance(gold, str):
        for parse in (json.loads, ast.literal_eval):  # a table holds a list as text
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                if isinstance(parsed := parse(gold), list | dict):
                    return read_tests(parsed)
        gold = [gold]
    if isinstance(gold, dict):
        inputs, outputs = gold.get("inputs"), gold.get("outputs")
        if gold.get("fn_name") or not (isinstance(inputs, list) and isinstance(outputs, list)):
            return []
        gold = [{"input": a, "output": b} for a, b in zip(inputs, outputs, strict=False)] * (
            len(inputs) == len(outputs)
        )
    tests = [_read_test(item) for item in gold] if isinstance(gold, list) else []
    return [] if None in tests else [test for test in tests if test is not None]


def _read_test(item: Any) -> Test | None:
    if isinstance(item, dict):
        given, expected = item.get("input"), item.get("output")
        return (given, expected) if isinstance(given, str) and isinstance(expected, str) and expected.strip() else None
    try:
        nodes = list(ast.walk(ast.parse(item))) if isinstance(item, str) else []
    except (SyntaxError, ValueError):
        return None
    checks = (isinstance(n, ast.Assert | ast.Raise) or getattr(n, "attr", "").startswith("assert") for n in nodes)
    # The sandbox has only the standard library. A name that it lacks would be left for the program to define.
    imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    imported |= {n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)}
    imported |= {n.id for n in nodes if isinstance(n, ast.Name)} & {"np", "numpy", "pytest"}
    can_run = all(name.partition(".")[0] in (*sys.stdlib_module_names, "solution") for name in imported)
    return item if any(checks) and can_run else None
