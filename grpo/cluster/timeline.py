"""What each process did when. Each appends to a file of its own, and those are joined for Perfetto at the end."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

SUFFIX = ".spans"
_file: ContextVar[Path | None] = ContextVar("spans", default=None)


@contextlib.contextmanager
def recording(log: Path | None) -> Iterator[None]:
    """Records spans in a file beside that log. With None, nothing is recorded."""
    before = _file.set(log and log.with_suffix(SUFFIX))
    try:
        yield
    finally:
        _file.reset(before)


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    if not (path := _file.get()):
        yield
        return
    start = _microseconds()
    try:
        yield
    finally:
        with path.open("a") as file:
            print(json.dumps({"name": name, "ts": start, "dur": _microseconds() - start}), file=file)


def _microseconds() -> int:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()  # or a kernel's time would go to whichever span next waits for it
    return time.time_ns() // 1000


def join_spans(logs: Path) -> str:
    """Returns all processes' spans in the Trace Event format. A line that a kill cut short is left out."""
    events: list[dict[str, Any]] = []
    for number, path in enumerate(sorted(logs.glob(f"*{SUFFIX}")), 1):
        track = {"pid": number, "tid": number}
        events.append(track | {"ph": "M", "name": "process_name", "args": {"name": path.stem}})
        for line in path.read_text().splitlines():
            with contextlib.suppress(json.JSONDecodeError):
                events.append(track | {"ph": "X"} | json.loads(line))
    return json.dumps({"traceEvents": events})
