"""A process that does the actors' slow imports once, while the driver checks the input. Actors are then forked from it.

That saves each actor its own imports, and they all share the memory of those. The server never imports Ray, so a fork
reads Ray's settings as any other worker does. fork_main.py has the server's side.
"""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grpo.cluster.cleanup import kill_ray_processes, private_folder

SCRIPT = str(Path(__file__).with_name("fork_main.py"))


@dataclass
class _Server:
    process: subprocess.Popen[bytes]
    address: str
    environment: dict[str, str]
    is_used: bool = False


_running: list[_Server] = []


@contextlib.contextmanager
def fork_server(environment: dict[str, str], preload: str, *arguments: str) -> Iterator[None]:
    """For Linux. The server calls `preload`, a `module:function`. Neither it nor a fork outlives the block."""
    with private_folder() as folder, contextlib.ExitStack() as stack:  # which no other user can enter
        address = os.path.join(folder, "fork")
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])  # Python ignores any others
        with socket.create_server(address, family=socket.AF_UNIX) as listener, _blocking_signals():
            command = [SCRIPT, "serve", address, str(listener.fileno()), path, preload, *arguments]
            process = subprocess.Popen(
                [sys.executable, "-P", *command],
                cwd=folder,  # by which the folder's watchdog knows it
                env=os.environ | environment | {"TMPDIR": folder},
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            stack.callback(process.wait)
            stack.callback(kill_ray_processes, folder)
        _running.append(server := _Server(process, address, environment))
        stack.callback(_running.remove, server)
        yield


def forking(environment: dict[str, str]) -> dict[str, str]:
    """The part of a Ray `runtime_env` that makes an actor a fork, if there is a server with that environment.

    OpenMP and the allocator read their settings as they are loaded, so a fork cannot have others than the server's.
    """
    if not _running:
        return {}
    server = _running[-1]
    if environment != server.environment:
        if not server.is_used:  # it was started for the first actor, and so would only take memory
            server.process.kill()
        return {}
    server.is_used = True
    return {"py_executable": shlex.join([sys.executable, "-I", "-S", SCRIPT, "stand-in", server.address])}


@contextlib.contextmanager
def _blocking_signals() -> Iterator[None]:
    """The server and its forks inherit the mask. Like Ray's own processes, they must last until a run is saved."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
