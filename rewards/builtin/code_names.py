"""Decides which names of a test the program supplies, and which the test relies on. The program has no say in it."""

import ast
import builtins
import collections
import importlib
import math
import re
import string
import sys
import typing
from collections.abc import Collection, Iterable

from rewards.builtin.code_source import Definition

_TOOLS: dict[str, Iterable[str]] = {
    "typing": typing.__all__,
    "collections": collections.__all__,
    "math": [name for name in dir(math) if not name.startswith("_")],
    "string": string.__all__,
    "itertools": ["accumulate", "chain", "combinations", "groupby", "islice", "pairwise", "permutations", "product"],
    "json": ["dumps", "loads"],
    "re": ["findall", "fullmatch"],
    "bisect": ["bisect_left", "bisect_right"],
    "functools": ["partial", "reduce"],
    "statistics": ["mean", "median", "pstdev", "stdev", "variance"],
    "heapq": ["heapify", "heappop", "heappush", "nlargest", "nsmallest"],
    "operator": ["attrgetter", "itemgetter"],
    "copy": ["copy", "deepcopy"],
    "datetime": ["date", "timedelta"],
    "decimal": ["Decimal"],
    "fractions": ["Fraction"],
    "random": ["randint", "randrange"],
}
# What a test may use without importing it, with the module that has it.
TOOLS = {name: module for module, names in _TOOLS.items() for name in names}
# What LeetCode imports for a solution, and so the harnesses of call-based tests too. A later one hides an earlier.
_AMBIENT = ["string", "re", "typing", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"]
_AMBIENT += ["itertools", "functools", "operator"]
_REQUEST = re.compile(r"\b(?:class|called|named) `?(\w+)|\b(?:write|implement|define|function|and) `?(\w+)\(", re.I)


def tool_imports(source: str, own: Collection[str]) -> list[str]:
    """Statements that import what a test uses of the standard library without saying so."""
    words = set(re.findall(r"\w+", source)) & set(TOOLS) - set(own)
    modules = {word for word in words if word == TOOLS[word] and f"{word}." in source}
    return [f"from {TOOLS[word]} import {word}" for word in sorted(words - modules)]


def ambient_imports(program: str) -> list[str]:
    """Statements that import what a program for call-based tests may take for granted."""
    words = set(re.findall(r"(?<![.\w])[A-Za-z]\w*", program)) - set(dir(builtins))
    found: dict[str, str] = {}
    for name in _AMBIENT:
        module = importlib.import_module(name)
        found |= {word: f"from {name} import {word}" for word in words & set(getattr(module, "__all__", dir(module)))}
    for word in words & {*_AMBIENT, "datetime", "io", "json", "sys"}:
        if word not in found or re.search(rf"\b{word}\.", program):
            found[word] = f"import {word}"
    return sorted(found.values())


def names_under_test(scripts: list[str], given: list[Definition], entry: str | None, prompt: str) -> set[str]:
    """The program's names. One that the prompt or the standard library has too is among them only for a reason.

    The reasons are that it is the entry point, that the prompt asks for it, or that some check is about nothing
    else: `gcd` is under test in `assert gcd(4, 6) == 2`, and `Counter` is not in `Counter(mix(a)) == b`.
    """
    stated = {entry} if entry else set()
    for definition in given:
        is_tested = any(re.search(rf"\b{name}\b", script) for name in definition.names for script in scripts)
        if (definition.stubs and is_tested) or entry in [function.name for function in definition.functions]:
            stated |= definition.names
    helpers = {name for definition in given for name in definition.names} - stated
    reader = _Reader(stated)
    for script in scripts:
        reader.read(ast.parse(script))
    known = {*TOOLS, *helpers, *dir(builtins)} - stated
    requested = {name for match in _REQUEST.findall(prompt) for name in match} & set(TOOLS) - helpers
    own = stated | set(reader.used) - (known - requested)
    if not own and (defined := helpers & set(reader.used) - set(TOOLS)):
        own = defined  # the prompt shows code that is to be mended
    open_to_claim = {*TOOLS, *helpers} - {"isclose"} - (helpers if stated else set())
    for check in [check for check in reader.checks if not own.intersection(check) and "" not in check]:
        candidates = [name for name in check if name in open_to_claim]
        named = [name for name in candidates if re.search(rf"\b{name}\b", prompt)]
        own |= set((named or candidates)[:1])
    # Something is under test, even if it has the name of a built-in, such as `sum`.
    named = [name for name in reader.used if re.search(rf"\b{name}\(", prompt)]
    return own or set([*named, *(name for name in reader.used if name in TOOLS), *reader.used][:1])


class _Reader(ast.NodeVisitor):
    """Follows the names that a test leaves undefined, through its variables, into its checks."""

    def __init__(self, stated: Collection[str]) -> None:
        self.stated = stated
        self.used: list[str] = []  # inner calls before outer ones, and from left to right
        self.checks: list[list[str]] = []  # the names behind each, where "" is a parameter, which may be anything
        self.behind: dict[str, list[str]] = {}

    def read(self, tree: ast.Module) -> None:
        self.behind = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                self.behind[node.name] = []
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    ours = getattr(node, "module", alias.name) == "solution" and alias.name != "*"
                    self.behind[alias.asname or alias.name.partition(".")[0]] = [""] * ours
                    self.used += ["solution"] * ours
        self.visit(tree)

    def sources(self, node: ast.AST) -> list[str]:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            name = node.value.id
            if name == "self":
                return self.behind.get(f"self.{node.attr}", [])
            if name in sys.stdlib_module_names and name not in self.behind and name not in self.stated:
                return []
        if isinstance(node, ast.Name):
            self.used += [node.id] * (node.id not in self.behind)
            return self.behind.get(node.id, [node.id])
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call):
            children = [*children[1:], node.func]
        elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            children.sort(key=lambda child: not isinstance(child, ast.comprehension))
        elif isinstance(node, ast.comprehension):
            self.bind(node.target, self.sources(node.iter))
        elif isinstance(node, ast.NamedExpr):
            self.bind(node.target, self.sources(node.value))
        elif isinstance(node, ast.arg):
            self.behind[node.arg] = []
        return list(dict.fromkeys(name for child in children for name in self.sources(child)))

    def bind(self, target: ast.AST, sources: list[str]) -> None:
        for node in ast.walk(target):
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                self.behind[ast.unparse(node)] = sources

    def visit(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                self.bind(ast.Tuple(targets, ast.Store()), self.sources(value))
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.withitem(value, ast.expr() as target):
                self.bind(target, self.sources(value))
            case ast.For(target, value, body, orelse):
                self.bind(target, self.sources(value))
                self.generic_visit(ast.Module([*body, *orelse], []))
            case ast.FunctionDef(name, parameters, body):
                outside, first = dict(self.behind), len(self.used)
                self.behind |= {arg.arg: [""] for arg in ast.walk(parameters) if isinstance(arg, ast.arg)}
                self.generic_visit(ast.Module(body, []))
                self.behind = outside | {key: value for key, value in self.behind.items() if "." in key}
                self.behind[name] = self.used[first:]
            case ast.ExceptHandler(_, str() as name):
                self.behind[name] = [""]
                self.generic_visit(node)
            case ast.Assert(value) | ast.If(value, [ast.Raise()], []):
                self.checks.append(self.sources(value))
            case ast.Expr(ast.Call(ast.Attribute(_, name)) as value) if name.startswith("assert"):
                self.checks.append(self.sources(value))
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name))) as value) if name in self.behind:
                self.behind[name] = self.sources(value)  # as in `results.append(f(1))`
            case ast.expr():
                self.sources(node)
            case _:
                self.generic_visit(node)
