"""Writing to stderr. Users' text is never read as markup or as a control sequence."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console

from grpo.errors import logger

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
PACKAGE = Path(__file__).parents[1]

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
line_prefix = ContextVar("line_prefix", default="")  # names this thread's run, when several run in parallel


def printable(text: str) -> str:
    """Escapes control characters, so that the text cannot move the cursor or change colours."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns the cells in columns, and returns one line for each row."""
    cells = [[printable(text).replace("\n", "\\n").replace("\t", "\\t") for text in row] for row in rows]
    widths = [max(map(cell_len, column)) + 2 for column in zip(*cells, strict=True)]
    return ["".join(t + " " * (w - cell_len(t)) for t, w in zip(row, widths, strict=True)).rstrip() for row in cells]


def say(message: str, style: str | None = None) -> None:
    lines = (line_prefix.get() + line for line in message.split("\n"))
    console.print(printable("\n".join(lines)), style=style)


def with_docs_located(message: str) -> str:
    """Messages name pages such as docs/install.md. An installed package holds the pages, so it gives their paths."""
    page = r"(?<![\w/.-])docs/[\w-]+\.md"
    return re.sub(page, lambda found: str(path) if (path := PACKAGE / found[0]).is_file() else found[0], message)


@contextlib.contextmanager
def without_repeated_notes() -> Iterator[None]:
    """Within the block, each distinct note is shown only the first time that it is logged."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {with_docs_located(record.getMessage())}", style="yellow")


logger.addHandler(_NoteHandler())
logger.setLevel(logging.WARNING)
logger.propagate = False  # or a program with logging of its own would see each line twice
