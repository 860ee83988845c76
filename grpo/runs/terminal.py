"""Writing to stderr. Users' text is never read as markup or as a control sequence."""

import logging
import re
from collections.abc import Sequence
from contextvars import ContextVar

from rich.cells import cell_len
from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
speaker = ContextVar("speaker", default="")  # what this thread's lines begin with, where runs go side by side


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """A plain table, a line for each row."""
    cells = [[printable(text).replace("\n", "\\n").replace("\t", "\\t") for text in row] for row in rows]
    widths = [max(map(cell_len, column)) + 2 for column in zip(*cells, strict=True)]
    return ["".join(t + " " * (w - cell_len(t)) for t, w in zip(row, widths, strict=True)).rstrip() for row in cells]


def say(message: str, style: str | None = None) -> None:
    lines = (speaker.get() + line for line in message.split("\n"))
    console.print(printable("\n".join(lines)), style=style)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}", style="yellow")


# Every note and warning goes to the logger "grpo". It does not propagate, or a program that has set up logging of its
# own would see each line twice.
logging.getLogger("grpo").addHandler(_NoteHandler())
logging.getLogger("grpo").setLevel(logging.WARNING)
logging.getLogger("grpo").propagate = False
