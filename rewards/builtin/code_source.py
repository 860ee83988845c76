"""Reads Python for the `code` reward, without running it.

It finds the code in a prompt and in a completion, and puts the two together as one program. It also decides which
names of a test the program supplies and which the test relies on, so that the program has no say in that.
"""

import ast
import builtins
import collections
import contextlib
import functools
import importlib
import itertools
import math
import re
import string
import symtable
import sys
import textwrap
import typing
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

_BLOCK = re.compile(r"^[ \t]*```[ \t]*([\w+-]*)[^\n]*\n(.*?)(?:```|\Z)", re.MULTILINE | re.DOTALL)
_OPENING = re.compile(r"(async def|def|class|import|from) |@\w|\w+ *(:[^=]+)?=")
# A `def` whose next line of code is indented no further, as in starter code.
_BODILESS = re.compile(
    r"^([ \t]*)(?:async )?def [^:\n(]*\([^)]*\)[^\n]*:[ \t]*(?:#.*)?$(?!(?:\n[ \t]*(?:#.*)?)*\n\1[ \t]+[^\s#])", re.M
)
_MAX_UNINDENTED_LINES = 60  # within one statement, as in a docstring
_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
_Function = ast.FunctionDef | ast.AsyncFunctionDef

_STDLIB_BY_MODULE: dict[str, Iterable[str]] = {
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
_STDLIB_NAMES = {name: module for module, names in _STDLIB_BY_MODULE.items() for name in names}
# What LeetCode imports for a solution, and so the harnesses of call-based tests too. A later one hides an earlier.
_PREIMPORTED = ["string", "re", "typing", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"]
_PREIMPORTED += ["itertools", "functools", "operator"]
_REQUEST = re.compile(r"\b(?:class|called|named) `?(\w+)|\b(?:write|implement|define|function|and) `?(\w+)\(", re.I)


@dataclass(frozen=True)
class Definition:
    """An import, a constant, a function or a class of the prompt."""

    source: str
    node: ast.stmt

    @functools.cached_property
    def names(self) -> set[str]:
        return _defined_names(self.source)

    @property
    def functions(self) -> list[_Function]:
        """The function itself, or the methods of a class."""
        nodes = self.node.body if isinstance(self.node, ast.ClassDef) else [self.node]
        return [node for node in nodes if isinstance(node, _Function)]

    @property
    def copyable(self) -> bool:
        """An instance of a class with a base or with slots cannot be copied field by field."""
        bases = {ast.unparse(base) for base in getattr(self.node, "bases", [])}
        return bases <= {"object"} and not re.search(r"__slots__|slots=True", self.source)

    @property
    def stubs(self) -> list[_Function]:
        """The functions that are left to write."""
        return [f for f in self.functions if all(_is_placeholder(s) or _is_preamble(s) for s in f.body)]


def read_definitions(text: str) -> list[Definition]:
    """The definitions that start a line, whether they are all of the text, in a block, or amid prose."""
    lines = text.replace("\r\n", "\n").split("\n")
    edges = [place for place, line in enumerate(lines) if re.match(r"[^\s#]", line)] + [len(lines)]
    found, done = [], 0
    for index, start in enumerate(edges[:-1]):
        if start < done or not _OPENING.match(lines[start]):
            continue
        for end in edges[index + 1 : index + _MAX_UNINDENTED_LINES]:
            source = "\n".join(lines[start:end]).rstrip().removesuffix("```")
            if tree := _parse(source) or _parse(source := _BODILESS.sub(r"\g<0>\n\1    pass", source)):
                found.append(Definition(source, tree.body[0]))
                done = end
                break
            if not _is_incomplete(source):
                break
    # Such a line as `sum = 10` is an example in the prose.
    return [d for d in found if not (isinstance(d.node, ast.Assign) and d.names & set(dir(builtins)))]


def find_program(answer: str, defining: bool = False, names: Collection[str] = ()) -> str:
    """The last Python block, else the last block without a language, else all of it.

    `defining` passes over a block that defines nothing, such as an example of use, or none of `names`.
    """
    rest = re.sub("</?answer>", "\n", answer)
    blocks = [(language.lower(), body) for language, body in _BLOCK.findall(rest)]
    blocks = [block for block in blocks if block[0] in ("python", "python3", "py", "")]
    marks = [rf"\b(def|class) +({'|'.join(map(re.escape, names))})\b"] if names else []
    marks += [r"\b(def|class|lambda)\b", r"\b(return|yield)\b"]
    for mark in marks if defining else []:
        if chosen := [block for block in blocks if re.search(mark, block[1])]:
            blocks = chosen
            break
    marked = [body for language, body in blocks if language]
    return textwrap.dedent((marked or [body for _, body in blocks] or [rest])[-1])


def write_program(answer: str, asked: list[Definition], names: Collection[str]) -> str:
    """The answer's program. One that is only a body goes under the last of the prompt's definitions in `asked`.

    `names` are what the tests call.
    """
    program = find_program(answer, defining=True, names=names)
    last = next((definition for definition in reversed(asked) if definition.functions), None)
    if last is None or _defined_names(program) & {*last.names, *names}:
        return program
    function = (last.stubs or last.functions)[-1]
    if not last.stubs and any(isinstance(node, ast.Return) for node in function.body):
        return program  # or the prompt's own code would be what earns the reward
    lines = last.source.split("\n")
    first, final = function.body[0], function.body[-1]
    header = "\n".join(lines[: function.end_lineno])
    if _is_placeholder(final):
        before = lines[final.lineno - 1].encode()[: final.col_offset].decode()
        header = "\n".join([*lines[: final.lineno - 1], before]).rstrip()
    margin = lines[first.lineno - 1][: first.col_offset]
    margin = margin if margin.isspace() else " " * (function.col_offset + 4)
    # The prompt may have opened a block, which the completion goes on with and closes.
    leading = re.sub("</?answer>", "\n", answer).partition("```")[0]
    leading_is_code = re.search(r"^\s*(return|yield)\b|\A\n*(  |\t)", leading, re.M)
    for body in [leading, program] if leading_is_code else [program]:
        for indented in _indentations(body.strip("\n"), margin):
            if indented.strip() and _defined_names(whole := f"{header}\n{indented}\n"):
                return whole
    return program


def _indentations(body: str, margin: str) -> Iterator[str]:
    """A body may be indented to fit, or to any other depth, or go on from a prompt that ends with the indentation."""
    candidates = [body] if body.startswith(margin) else []
    candidates += [textwrap.indent(textwrap.dedent(body), margin), margin + body.lstrip(), body]
    candidates = [indented for indented in candidates if indented[:1].isspace()]
    yield from candidates
    for indented in candidates:  # a base model runs on after the function has ended
        yield "\n".join(itertools.takewhile(lambda line: not re.match(r"[^\s#]", line), indented.split("\n")))


def _is_incomplete(source: str) -> bool:
    """Whether further lines could make Python of this, which spares trying them all after each line of prose."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except _NOT_PYTHON as error:
        return source.startswith("@") or bool(re.search("never closed|unterminated triple", str(error)))
    return False


def _is_placeholder(node: ast.stmt) -> bool:
    return bool(re.match(r"pass$|\.\.\.$|raise NotImplemented", ast.unparse(node)))


def _is_preamble(node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Import | ast.ImportFrom)


def _parse(source: str) -> ast.Module | None:
    with contextlib.suppress(*_NOT_PYTHON), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def _defined_names(source: str) -> set[str]:
    """The names that a module defines. It has none if it does not compile. Nothing of it is run."""
    with contextlib.suppress(*_NOT_PYTHON), warnings.catch_warnings(action="ignore"):
        compile(source, "solution.py", "exec")
        symbols = symtable.symtable(source, "solution.py", "exec").get_symbols()
        return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return set()


def imports_for_test(source: str, tested: Collection[str]) -> list[str]:
    """Statements that import what a test uses of the standard library without saying so."""
    words = set(re.findall(r"\w+", source)) & set(_STDLIB_NAMES) - set(tested)
    modules = {word for word in words if word == _STDLIB_NAMES[word] and f"{word}." in source}
    return [f"from {_STDLIB_NAMES[word]} import {word}" for word in sorted(words - modules)]


def imports_for_program(program: str) -> list[str]:
    """Statements that import what a program for call-based tests may take for granted."""
    words = set(re.findall(r"(?<![.\w])[A-Za-z]\w*", program)) - set(dir(builtins))
    found: dict[str, str] = {}
    for name in _PREIMPORTED:
        module = importlib.import_module(name)
        found |= {word: f"from {name} import {word}" for word in words & set(getattr(module, "__all__", dir(module)))}
    for word in words & {*_PREIMPORTED, "datetime", "io", "json", "sys"}:
        if word not in found or re.search(rf"\b{word}\.", program):
            found[word] = f"import {word}"
    return sorted(found.values())


def names_under_test(scripts: list[str], given: list[Definition], entry: str | None, prompt: str) -> set[str]:
    """The names that the program must supply.

    A name that the prompt or the standard library has too counts only if it is the entry point, if the prompt asks for
    it, or if some check is about nothing else. So `gcd` is under test in `assert gcd(4, 6) == 2`, and
    `Counter` is not in `Counter(mix(a)) == b`.
    """
    stated = {entry} if entry else set()
    for definition in given:
        is_tested = any(re.search(rf"\b{name}\b", script) for name in definition.names for script in scripts)
        if (definition.stubs and is_tested) or entry in [function.name for function in definition.functions]:
            stated |= definition.names
    helpers = {name for definition in given for name in definition.names} - stated
    tracer = _NameTracer(stated)
    for script in scripts:
        tracer.read(ast.parse(script))
    known = {*_STDLIB_NAMES, *helpers, *dir(builtins)} - stated
    requested = {name for match in _REQUEST.findall(prompt) for name in match} & set(_STDLIB_NAMES) - helpers
    tested = stated | set(tracer.used) - (known - requested)
    if not tested and (defined := helpers & set(tracer.used) - set(_STDLIB_NAMES)):
        tested = defined  # the prompt shows code that is to be mended
    claimable = {*_STDLIB_NAMES, *helpers} - {"isclose"} - (helpers if stated else set())
    for check in [check for check in tracer.checks if not tested.intersection(check) and "" not in check]:
        candidates = [name for name in check if name in claimable]
        named = [name for name in candidates if re.search(rf"\b{name}\b", prompt)]
        tested |= set((named or candidates)[:1])
    # Something is under test, even if it has the name of a built-in, such as `sum`.
    named = [name for name in tracer.used if re.search(rf"\b{name}\(", prompt)]
    return tested or set([*named, *(name for name in tracer.used if name in _STDLIB_NAMES), *tracer.used][:1])


class _NameTracer(ast.NodeVisitor):
    """Follows the names that a test leaves undefined, through its variables, into its checks."""

    def __init__(self, stated: Collection[str]) -> None:
        self.stated = stated
        self.used: list[str] = []  # inner calls before outer ones, and from left to right
        # The names that each check depends on, where "" is a parameter, which may be anything.
        self.checks: list[list[str]] = []
        self.origins: dict[str, list[str]] = {}  # for each variable, the undefined names that it depends on

    def read(self, tree: ast.Module) -> None:
        self.origins = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                self.origins[node.name] = []
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    from_solution = getattr(node, "module", alias.name) == "solution" and alias.name != "*"
                    self.origins[alias.asname or alias.name.partition(".")[0]] = [""] if from_solution else []
                    if from_solution:
                        self.used.append("solution")
        self.visit(tree)

    def sources(self, node: ast.AST) -> list[str]:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            name = node.value.id
            if name == "self":
                return self.origins.get(f"self.{node.attr}", [])
            if name in sys.stdlib_module_names and name not in self.origins and name not in self.stated:
                return []
        if isinstance(node, ast.Name):
            if node.id not in self.origins:
                self.used.append(node.id)
            return self.origins.get(node.id, [node.id])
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
            self.origins[node.arg] = []
        return list(dict.fromkeys(name for child in children for name in self.sources(child)))

    def bind(self, target: ast.AST, sources: list[str]) -> None:
        for node in ast.walk(target):
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                self.origins[ast.unparse(node)] = sources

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
                outside, first = dict(self.origins), len(self.used)
                self.origins |= {arg.arg: [""] for arg in ast.walk(parameters) if isinstance(arg, ast.arg)}
                self.generic_visit(ast.Module(body, []))
                self.origins = outside | {key: value for key, value in self.origins.items() if "." in key}
                self.origins[name] = self.used[first:]
            case ast.ExceptHandler(_, str() as name):
                self.origins[name] = [""]
                self.generic_visit(node)
            case ast.Assert(value) | ast.If(value, [ast.Raise()], []):
                self.checks.append(self.sources(value))
            case ast.Expr(ast.Call(ast.Attribute(_, name)) as value) if name.startswith("assert"):
                self.checks.append(self.sources(value))
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name))) as value) if name in self.origins:
                self.origins[name] = self.sources(value)  # as in `results.append(f(1))`
            case ast.expr():
                self.sources(node)
            case _:
                self.generic_visit(node)
