"""Finds the Python in a prompt and in a completion, and puts the two together as one program."""

import ast
import builtins
import contextlib
import functools
import itertools
import re
import symtable
import textwrap
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

_BLOCK = re.compile(r"^[ \t]*```[ \t]*([\w+-]*)[^\n]*\n(.*?)(?:```|\Z)", re.MULTILINE | re.DOTALL)
_OPENING = re.compile(r"(async def|def|class|import|from) |@\w|\w+ *(:[^=]+)?=")
# A `def` whose next line of code is indented no further, as in starter code.
_BODILESS = re.compile(
    r"^([ \t]*)(?:async )?def [^:\n(]*\([^)]*\)[^\n]*:[ \t]*(?:#.*)?$(?!(?:\n[ \t]*(?:#.*)?)*\n\1[ \t]+[^\s#])", re.M
)
_MOST_UNINDENTED_LINES = 60  # within one statement, as in a docstring
_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    """An import, a constant, a function or a class of the prompt."""

    source: str
    node: ast.stmt

    @functools.cached_property
    def names(self) -> set[str]:
        return _bound(self.source)

    @property
    def functions(self) -> list[_Function]:
        """Itself, or its methods."""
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
        for end in edges[index + 1 : index + _MOST_UNINDENTED_LINES]:
            source = "\n".join(lines[start:end]).rstrip().removesuffix("```")
            if tree := _parse(source) or _parse(source := _BODILESS.sub(r"\g<0>\n\1    pass", source)):
                found.append(Definition(source, tree.body[0]))
                done = end
                break
            if not _goes_on(source):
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
    marks = [rf"\b(def|class) +({'|'.join(map(re.escape, names))})\b"] * bool(names)
    for mark in [*marks, r"\b(def|class|lambda)\b", r"\b(return|yield)\b"] * defining:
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
    if last is None or _bound(program) & {*last.names, *names}:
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
    for body in [leading] * bool(re.search(r"^\s*(return|yield)\b|\A\n*(  |\t)", leading, re.M)) + [program]:
        for placed in _placements(body.strip("\n"), margin):
            if placed.strip() and _bound(whole := f"{header}\n{placed}\n"):
                return whole
    return program


def _placements(body: str, margin: str) -> Iterator[str]:
    """A body may be indented to fit, or to any other depth, or go on from a prompt that ends with the indentation."""
    placements = [body] * body.startswith(margin) + [textwrap.indent(textwrap.dedent(body), margin)]
    placements += [margin + body.lstrip(), body]
    placements = [placed for placed in placements if placed[:1].isspace()]
    yield from placements
    for placed in placements:  # a base model runs on after the function has ended
        yield "\n".join(itertools.takewhile(lambda line: not re.match(r"[^\s#]", line), placed.split("\n")))


def _goes_on(source: str) -> bool:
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


def _bound(source: str) -> set[str]:
    """The names that a module defines. It has none if it does not compile. Nothing of it is run."""
    with contextlib.suppress(*_NOT_PYTHON), warnings.catch_warnings(action="ignore"):
        compile(source, "solution.py", "exec")
        symbols = symtable.symtable(source, "solution.py", "exec").get_symbols()
        return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return set()
