"""The two scripts behind fork_server.py. They import only the standard library, so each starts at once.

`serve` does the slow imports and then waits. Ray runs `stand_in` where it would run Python. That hands its arguments
and its environment to the server, whose fork becomes the Ray worker.
"""

import ctypes
import fcntl
import gc
import json
import os
import pkgutil
import resource
import runpy
import signal
import socket
import sys
from itertools import dropwhile

PR_SET_PDEATHSIG = 1


def serve(listener: socket.socket, path: list[str], preload: str, *arguments: str) -> socket.socket:
    """Returns only in a fork, with its connection to the stand-in."""
    gc.disable()
    sys.path[:] = path
    pkgutil.resolve_name(preload)(*arguments)
    gc.freeze()  # a collection would write to each object, and so copy the pages that the forks share
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a fork which has ended leaves no zombie
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            gc.enable()
            return connection
        connection.close()


def become_worker(connection: socket.socket) -> None:
    """Runs Ray's worker in the stand-in's surroundings. The connection stays open, and each of the two ends with it."""
    os.setpgid(0, 0)  # Ray may kill a worker's whole process group
    with connection.makefile("rb") as lines:
        command, environment, folder, open_files = json.loads(lines.readline())
    # The kernel sends this signal when the connection closes, so it ends even a process that is stopped or stuck.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.sendall(b"!")  # which fails if the stand-in has ended already
    os.environ.update(environment)
    os.chdir(folder)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    sys.argv = list(dropwhile(lambda word: word.startswith("-"), command))  # without the interpreter's own flags
    runpy.run_path(sys.argv[0], run_name="__main__")


def stand_in(address: str, command: list[str]) -> None:
    """If the server has ended, this process runs the worker itself, and an import that fails is reported as usual."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # it ends with Ray, and the fork with it
    request = [command, dict(os.environ), os.getcwd(), resource.getrlimit(resource.RLIMIT_NOFILE)]
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address)
            connection.sendall(f"{json.dumps(request)}\n".encode())
            is_forked = bool(connection.recv(1))
        except OSError:
            is_forked = False
        if is_forked:
            connection.recv(1)
            return
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    role, address, *rest = sys.argv[1:]
    if role == "serve":
        become_worker(serve(socket.socket(fileno=int(rest[0])), json.loads(rest[1]), *rest[2:]))
    else:
        stand_in(address, rest)
