"""The part of an actor that runs in its process."""

import ctypes
import os
import signal
import sys
import traceback
from typing import Any

PR_SET_PDEATHSIG = 1


class Host:
    def __init__(self, log: str, folder: str) -> None:
        os.chdir(folder)
        if sys.platform == "linux":  # to end with Ray even while it is stopped or stuck
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        self.log_to(log, "has started")
        self.target: Any = None

    def log_to(self, log: str, news: str) -> None:
        with open(log, "a") as file:
            for descriptor in {1, 2, sys.stdout.fileno(), sys.stderr.fileno()}:
                os.dup2(file.fileno(), descriptor)
        print(f"Process {os.getpid()} {news}.", flush=True)

    def call(self, method: str, *args: Any) -> Any:
        try:
            if method != "__init__":
                return getattr(self.target, method)(*args)
            build, *arguments = args
            self.target = build(*arguments)
            return None
        except Exception:
            traceback.print_exc()
            raise
        finally:
            sys.stdout.flush()
            sys.stderr.flush()

    def pulse(self) -> None:
        """Answered by a thread of its own, while a call is running."""
