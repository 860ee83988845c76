"""Turns SIGINT and SIGTERM into a KeyboardInterrupt, which is delayed during work that must not stop halfway."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

# `timeout` and some schedulers signal a process and then its group. That is one request, and not a second.
DUPLICATE_SECONDS = 0.05
FORCED_EXIT_SECONDS = 5


class Interrupts:
    """A context manager that handles both signals. A second signal interrupts even work that defers the first."""

    def __init__(self) -> None:
        self.forced = False  # whether a second signal has come
        self._signalled_at: float | None = None
        self._deferring = False
        self._old_handlers: dict[int, Any] = {}
        # Ends this process if the cleanup after a second signal hangs. Its children notice, and end themselves.
        self._forced_exit = threading.Timer(FORCED_EXIT_SECONDS, os._exit, [130])

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other can receive signals
            self._old_handlers = {
                number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        self._forced_exit.cancel()
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Delays a first signal until the end of the block."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        self.check()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Inside `deferred`, lets a signal interrupt work that can be dropped."""
        self._deferring = False
        try:
            self.check()
            yield
        finally:
            self._deferring = True

    def check(self) -> None:
        """Raises KeyboardInterrupt if a signal has come: it was deferred, or a library swallowed the exception."""
        if self._signalled_at is not None:
            raise KeyboardInterrupt

    def _handle(self, *_: object) -> None:
        now = time.monotonic()
        if self._signalled_at is None:
            self._signalled_at = now
            if not self._deferring:
                raise KeyboardInterrupt
        elif now - self._signalled_at > DUPLICATE_SECONDS and not self.forced:
            self.forced = True
            self._forced_exit.start()
            raise KeyboardInterrupt


class ThreadInterrupts(Interrupts):
    """Signals reach only the main thread. A run on another thread stops after its current step or evaluation."""

    def __init__(self, main: Interrupts) -> None:
        super().__init__()
        self.main = main

    def check(self) -> None:
        self.main.check()
        super().check()

    def stop(self) -> None:
        self._signalled_at = time.monotonic()
