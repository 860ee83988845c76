"""Reads a row's tests, in the layouts that coding sets publish them in."""

import ast
import base64
import contextlib
import json
import pickletools
import re
import sys
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

MAX_UNPACKED = 2**28  # bytes
_CALL_TYPES = ("functional", "function_call", "call_based")
_MODULES = {"np": "numpy", "numpy": "numpy", "pd": "pandas", "pytest": "pytest"}  # that tests use without an import
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError)


@dataclass(frozen=True)
class StdioTest:
    """What a program reads, and what it must print."""

    stdin: str
    expected: str


@dataclass(frozen=True)
class CallTest:
    """A call of one function, and what it may return."""

    name: str | None  # None leaves it to the rest of the row
    arguments: list[Any]
    accepted: list[Any]  # it must return one of these


Test = str | StdioTest | CallTest  # a text is Python that must run through


def read_tests(gold: Any, name: str | None = None, packages: Collection[str] = ()) -> list[Test]:
    """The tests in a cell. There are none if any of them could not tell a right program from a wrong one.

    `name` is a function that the row's other columns say to call. `packages` are those in the sandbox.
    """
    try:
        cases = _cases(gold, {"fn_name": name})
        tests = [_read_script(case, packages) if isinstance(case, str) else _read_case(case) for case in cases]
    except _PARSE_ERRORS:
        return []
    calls = [test for test in tests if isinstance(test, CallTest)]
    # APPS and TACO put the results of some problems in lists of one, and do not say which. LiveCodeBench never does.
    if all(isinstance(call.accepted[0], list) and len(call.accepted[0]) == 1 for call in calls) and not any(
        isinstance(case, dict) and case.get("testtype") for case in cases
    ):
        for call in calls:
            call.accepted.append(call.accepted[0][0])
    return [] if all(map(_expects_nothing, tests)) else tests


def _expects_nothing(test: Test) -> bool:
    """Whether it only asks for None, which a function without a body returns."""
    if not isinstance(test, str):
        return isinstance(test, CallTest) and None in test.accepted
    checks = re.findall(r"(?m)^.*\b(?:assert|raise).*$", test)
    return all(re.fullmatch(r"\s*assert [\w.]+\(.*\) (?:==|is) None\s*", check) for check in checks)


def function_named(fields: dict[str, Any]) -> str | None:
    """The function to call, according to a test or to a row's columns."""
    metadata = _structure(fields.get("metadata"))
    places = [fields, metadata] if isinstance(metadata, dict) else [fields]
    names = (place.get(key) for place in places for key in ("fn_name", "func_name"))
    return next((name.strip() for name in names if isinstance(name, str) and name.strip()), None)


def _cases(gold: Any, outer: dict[str, Any]) -> list[Any]:
    """Each test as Python, or as a mapping with its input, its output and what the objects around it say."""
    gold = _structure(gold)
    if isinstance(gold, str):
        return [gold]
    if isinstance(gold, list):
        return [_inherit(outer, item) if isinstance(item, dict) else item for item in gold]
    if not isinstance(gold, dict):
        raise ValueError("these are no tests")
    outer = _inherit(outer, gold)
    if not str(gold.get("language") or "python").lower().startswith("py"):
        raise ValueError("these are for another language")
    if gold.get("test_cases") is not None:
        return _cases(gold["test_cases"], outer)
    inputs, outputs = outer.get("inputs"), outer.get("outputs")
    if inputs is None:  # CodeContests has a list of inputs beside a list of outputs too, under the names of one test
        inputs, outputs = outer.get("input"), outer.get("output")
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            if isinstance(inputs, list) and not outer["fn_name"] and any("\n" in str(item) for item in inputs):
                raise ValueError("these are several inputs, and not the lines of one")
            return [outer]
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise ValueError("the inputs and the outputs are not lists")
    return [outer | {"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)]


def _inherit(outer: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    kinds = {key: inner.get(key) or outer.get(key) for key in ("type", "testtype")}
    return inner | kinds | {"fn_name": function_named(inner) or outer["fn_name"]}


def _structure(value: Any) -> Any:
    """The list or mapping that a table holds as text, or else the value itself."""
    if isinstance(value, str):
        for parse in (_literal, _unpack):
            with contextlib.suppress(*_PARSE_ERRORS, zlib.error):
                if isinstance(parsed := parse(value), list | dict):
                    return parsed
    return value


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text.strip())


def _unpack(text: str) -> Any:
    """LiveCodeBench's private tests are JSON in a compressed pickle, which is read here without being run."""
    pickled = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), MAX_UNPACKED)
    (content,) = (argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str))
    return json.loads(content)


def _read_case(case: Any) -> StdioTest | CallTest:
    if not (isinstance(case, dict) and "input" in case and "output" in case):
        raise ValueError("a test needs an input and an output")
    given, expected = case["input"], case["output"]
    kind = str(case["testtype"] or case["type"] or "").lower()
    if kind in _CALL_TYPES or (case["fn_name"] and not kind.startswith("stdin")):
        if isinstance(given, str):  # a line for each argument, and the result as text too
            arguments = [_literal(line) for line in given.split("\n") if line.strip()]
            with contextlib.suppress(*_PARSE_ERRORS):
                expected = _literal(expected)
        else:
            arguments = [_with_number_keys(item) for item in (given if isinstance(given, list | tuple) else [given])]
        return CallTest(case["fn_name"], arguments, [expected])
    if not _text(expected).strip():
        raise ValueError("an empty program prints nothing too")
    return StdioTest(_text(given), _text(expected))


def _with_number_keys(argument: Any) -> Any:
    """JSON turns the keys of a dict into texts, and the harnesses of APPS and TACO turn whole numbers back."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]*", str(key)) for key in argument):
        return {int(key): item for key, item in argument.items()}
    return argument


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise ValueError("this is neither a text nor its lines")
    return "".join(str(line).rstrip("\r\n") + "\n" for line in lines)


def _read_script(source: str, packages: Collection[str]) -> str:
    nodes = list(ast.walk(ast.parse(source)))
    checks = (isinstance(n, ast.Assert | ast.Raise) or getattr(n, "attr", "").startswith("assert") for n in nodes)
    # A module that the sandbox lacks would be left for the program to define.
    imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    imported |= {n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)}
    used = {n.id for n in nodes if isinstance(n, ast.Name)}
    dotted = {getattr(n.value, "id", None) for n in nodes if isinstance(n, ast.Attribute)}
    implied = {name: _MODULES.get(name, name) for name in dotted & {*_MODULES, *packages} if name}
    needed = {name.partition(".")[0] for name in [*imported, *implied.values()]}
    if not (any(checks) and needed <= {*sys.stdlib_module_names, *packages, "solution"}):
        raise ValueError("it checks nothing, or needs a package")
    outer = [n for holder in nodes if isinstance(holder, ast.Module | ast.ClassDef) for n in holder.body]
    cases = [n for n in outer if isinstance(n, ast.FunctionDef) and n.name.startswith("test") and n.name not in used]
    if any(
        arg.arg != "self"
        for n in cases
        for arg in n.args.args[: len(n.args.args) - len(n.args.defaults)]
        if "patch" not in source
    ):
        raise ValueError("it needs pytest to call it, with fixtures or parameters")
    return "".join(f"import {module} as {name}\n" for name, module in implied.items()) + source
