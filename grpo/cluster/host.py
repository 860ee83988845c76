"""The part of an actor that runs in the actor's own process. actors.py has the driver's side."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from grpo.cluster.timeline import recording, span
from grpo.errors import ActorError

PR_SET_PDEATHSIG = 1
LOOPBACK = "127.0.0.1"
_progress = 0


class Heartbeat(NamedTuple):
    progress: int  # it rises for as long as the work advances
    unfinished: int  # the samples that are left


def note_progress() -> None:
    """A long call does this after each piece of its work, which starts `recovery.call_timeout` anew."""
    global _progress
    _progress += 1


class Host:
    """The one class that Ray runs. It builds an object, passes calls on to it, and writes its output to a log."""

    def __init__(self, log: Path, profile: bool, folder: str, is_forked: bool) -> None:
        with contextlib.suppress(FileNotFoundError):  # another node may lack the folder; all paths are absolute
            os.chdir(folder)
        # So that the actor ends with Ray even while it is stopped or stuck. A fork's parent is the fork server, which
        # it must outlive, so its stand-in does this for it.
        if sys.platform == "linux" and not is_forked:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        _choose_interfaces()
        self.log_to(log, profile, f"has started on {node_address()}")
        self.target: Any = None
        gc.disable()  # until the first call, whose arguments bring the large imports: see `gc_paused`

    def log_to(self, log: Path, profile: bool, event: str) -> None:
        self.timeline = log if profile else None
        log.parent.mkdir(parents=True, exist_ok=True)  # an evaluation's logs are not on shared storage
        with log.open("a") as file:
            for descriptor in {1, 2, sys.stdout.fileno(), sys.stderr.fileno()}:
                os.dup2(file.fileno(), descriptor)
        print(f"Process {os.getpid()} {event}.", flush=True)

    def build(self, factory: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        with self._logged("__init__"):
            self.target = factory(*args, **kwargs)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._logged(function.__name__):
            return function(*args, **kwargs)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._logged(method):
            return getattr(self.target, method)(*args, **kwargs)

    def call_by_reference(self, method: str, *args: Any, **kwargs: Any) -> tuple[None, Any]:
        """Ray stores the two results apart, so the driver can wait for the first and never fetch the second."""
        return None, self.call(method, *args, **kwargs)

    def heartbeat(self) -> Heartbeat:
        """A thread of its own answers this while a call is running. An engine counts its progress itself."""
        if hasattr(self.target, "unfinished"):
            return Heartbeat(self.target.tokens_drawn, self.target.unfinished())
        return Heartbeat(_progress, 0)

    @contextlib.contextmanager
    def _logged(self, name: str) -> Iterator[None]:
        if not gc.isenabled():
            gc.freeze()  # no later collection needs to look at what was imported
            gc.enable()
        try:
            with recording(self.timeline), span(name):
                yield
        except Exception as error:
            traceback.print_exc()
            raise ActorError(f"{type(error).__name__}: {error}") from None  # Ray cannot pickle every kind of error
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


def node_address() -> str:
    import ray

    return ray.util.get_node_ip_address()


def free_address() -> tuple[str, int]:
    with socket.create_server((node_address(), 0)) as probe:
        return probe.getsockname()


def init_method() -> str:
    """A rendezvous for torch.distributed. Its TCP store listens on every interface, so one machine uses a file."""
    if node_address() == LOOPBACK:
        return f"file://{tempfile.mkdtemp()}/ranks"
    return "tcp://{}:{}".format(*free_address())


def _choose_interfaces() -> None:
    """By itself gloo goes by the host's name, which is the LAN on a laptop, and often loopback on a cluster."""
    address = node_address()
    for name in (name for name, found in psutil.net_if_addrs().items() if any(a.address == address for a in found)):
        if address == LOOPBACK:
            os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
