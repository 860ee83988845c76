"""SIGINT and SIGTERM, as a KeyboardInterrupt that waits for work which must not be left half done."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

# `timeout` and some schedulers signal a process and then its group. That is one request, and not a second.
ECHO_SECONDS = 0.05
LAST_RESORT_SECONDS = 5


class Interrupts:
    def __init__(self) -> None:
        self.forced = False  # by a second signal, which waits for nothing
        self._first: float | None = None
        self._held = False
        self._before: dict[int, Any] = {}
        # In case the clearing up hangs as well. The janitor and the rewards' watchdogs then do it.
        self._last_resort = threading.Timer(LAST_RESORT_SECONDS, os._exit, [130])

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other can receive signals
            self._before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        self._last_resort.cancel()
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._held = True
        try:
            yield
        finally:
            self._held = False
        self.check()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Within `held`, for work that can be dropped."""
        self._held = False
        try:
            self.check()
            yield
        finally:
            self._held = True

    def check(self) -> None:
        """Raises a signal that is still to be acted on: one that was held, or whose exception a library dropped."""
        if self._first is not None:
            raise KeyboardInterrupt

    def _handle(self, *_: object) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first = now
            if not self._held:
                raise KeyboardInterrupt
        elif now - self._first > ECHO_SECONDS and not self.forced:
            self.forced = True
            self._last_resort.start()
            raise KeyboardInterrupt


class ThreadInterrupts(Interrupts):
    """For a run on another thread, which no signal reaches. It stops after the step or evaluation that it is in."""

    def __init__(self, main: Interrupts) -> None:
        super().__init__()
        self.main = main

    def check(self) -> None:
        self.main.check()
        super().check()

    def stop(self) -> None:
        self._first = time.monotonic()
