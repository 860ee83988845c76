"""What a Python test relies on besides the program: helpers from the row, and arguments that stay as they were."""

import ast
import builtins
import re
from collections.abc import Collection, Iterator

from rewards.builtin.code_source import Definition, read_definitions
from rewards.builtin.sandbox_main import HiddenChanges


def find_helpers(
    scripts: list[str], given: list[Definition], entry: str | None, prompt: str, columns: list[str]
) -> list[Definition]:
    """The code of the columns that define what the tests lack. One that also solves the task is never used."""
    lacking = _undefined(scripts) - {name for d in given if not d.stubs for name in d.names}
    asked = {entry} if entry else {name for name in lacking if _mentions(prompt, name)}
    found: list[Definition] = []
    for text in columns:
        if asked and text.strip() not in prompt and any(_mentions(text, name) for name in lacking - {entry}):
            definitions = [definition for definition in read_definitions(text) if not definition.stubs]
            defined = {name for definition in definitions for name in definition.names}
            found += definitions if defined & lacking and asked - defined else []
    return found


def check_asked_for(scripts: list[str], tested: Collection[str], entry: str | None, prompt: str) -> None:
    """Where the row names what is to be written, no right program could know to write anything else."""
    lacking = _undefined(scripts) & set(tested) - {entry}
    unasked = {name for name in lacking if not re.search(rf"\b{name}", prompt, re.IGNORECASE)}
    if unasked and (entry or any(_mentions(prompt, name) for name in lacking)):
        raise ValueError(f"the tests need {min(unasked)}, which the prompt does not ask for and no column defines")


def hidden_changes(script: str, tested: Collection[str]) -> HiddenChanges:
    """A test sees no change to an argument that it uses only to judge the result, as in `order(xs) == sorted(xs)`.

    It sees all if it checks the argument by itself, as in `xs[:count] == [1, 2]`. If it judges the argument only by
    itself, as in `xs == sorted(xs)`, it sees all but an emptying.
    """
    nodes = list(ast.walk(ast.parse(script)))
    checkers = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "check")
    program = {*tested, *(argument.arg for node in checkers for argument in node.args.args)}
    for node in nodes:  # and the variables that hold its results
        if isinstance(node, ast.Assign) and _names(node.value) & program:
            program |= {name for target in node.targets for name in _names(target)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and _names(node.func) & program]
    inside = {id(part) for call in calls for given in [*call.args, *call.keywords] for part in ast.walk(given)}
    variables = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    passed = {node.id for node in variables if id(node) in inside} - program - set(dir(builtins))
    first = min(((call.lineno, call.col_offset) for call in calls), default=(0, 0))
    later = {id(n) for n in variables if n.id in passed and id(n) not in inside and (n.lineno, n.col_offset) > first}
    for sides in _checks(nodes):
        uses = [id(node) in later for side in sides for node in ast.walk(side)]
        if any(uses) and not any(_names(side) & program for side in sides):
            return "emptying" if len(sides) > 1 and set.intersection(passed, *map(_names, sides)) else "none"
    asks_identity = (
        isinstance(n, ast.Compare) and isinstance(n.ops[0], ast.Is | ast.IsNot) and id(n.comparators[0]) in later
        for n in nodes
    )
    return "all" if later and not any(asks_identity) else "none"


def _checks(nodes: list[ast.AST]) -> Iterator[list[ast.expr]]:
    """What each check compares."""
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("assert"):
            yield node.args
        elif isinstance(node, ast.Assert | ast.If):
            for part in node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]:
                sides = [part.left, *part.comparators] if isinstance(part, ast.Compare) else [part]
                items = [side.elts if isinstance(side, ast.Tuple) else [] for side in sides]
                yield from map(list, zip(*items, strict=False)) if all(items) else [sides]


def _names(node: ast.AST) -> set[str]:
    """Those in an expression, except in an index."""
    if isinstance(node, ast.Name | ast.Subscript):
        return {node.id} if isinstance(node, ast.Name) else _names(node.value)
    return {name for child in ast.iter_child_nodes(node) for name in _names(child)}


def _undefined(scripts: list[str]) -> set[str]:
    nodes = [node for script in scripts for node in ast.walk(ast.parse(script))]
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    bound |= {
        getattr(node, key, None) or ""
        for node in nodes
        if not isinstance(node, ast.keyword)
        for key in ("name", "asname", "arg")
    }
    return read - {name.partition(".")[0] for name in bound} - {*dir(builtins), "__file__"}


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"\b{name}\b", text))
