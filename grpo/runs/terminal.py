"""Writing to stderr. Users' text is never read as markup or as a control sequence."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console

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
    """A message names a page as docs/NAME.md. In an installed package, which holds the pages, it gets their path."""
    page = r"(?<![\w/.-])docs/[\w-]+\.md"
    return re.sub(page, lambda found: str(path) if (path := PACKAGE / found[0]).is_file() else found[0], message)


@contextlib.contextmanager
def without_repeated_notes() -> Iterator[None]:
    """Within the block, each distinct note is shown only the first time that it is logged."""
    # The filters go on the handlers, because a logger's own filters never see the records of its children.
    filters = {handler: _FirstTimeOnly() for handler in logging.getLogger("grpo").handlers}
    for handler, first_time_only in filters.items():
        handler.addFilter(first_time_only)
    try:
        yield
    finally:
        for handler, first_time_only in filters.items():
            handler.removeFilter(first_time_only)


class _FirstTimeOnly(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return is_new


def enable_notes() -> None:
    """`logging.config.dictConfig` disables all existing loggers by default, which would silence our warnings."""
    for name in [name for name in logging.root.manager.loggerDict if name.partition(".")[0] == "grpo"]:
        logging.getLogger(name).disabled = False


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {with_docs_located(record.getMessage())}", style="yellow")


# Every note and warning goes to the logger "grpo". It does not propagate, or a program that has set up logging of its
# own would see each line twice.
logging.getLogger("grpo").addHandler(_NoteHandler())
logging.getLogger("grpo").setLevel(logging.WARNING)
logging.getLogger("grpo").propagate = False
