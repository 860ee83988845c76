"""The part of an actor that runs in its process."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
import tempfile
import traceback
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil

from grpo.cluster.timeline import recording, span

PR_SET_PDEATHSIG = 1
LOOPBACK = "127.0.0.1"
BUILD, ASK = "__init__", "__call__"  # in place of a method: call the first argument, and keep or return the result


def own_address() -> str:
    import ray

    return ray.util.get_node_ip_address()


def free_address() -> tuple[str, int]:
    with socket.create_server((own_address(), 0)) as probe:
        return probe.getsockname()


def meeting_point() -> str:
    """For torch.distributed. Its TCP store listens on every interface, so one machine uses a file instead."""
    if own_address() == LOOPBACK:
        return f"file://{tempfile.mkdtemp()}/ranks"
    return "tcp://{}:{}".format(*free_address())


def _choose_interfaces() -> None:
    """gloo goes by the host's name, which is the LAN on a laptop, and often loopback on a cluster."""
    address = own_address()
    for name in (name for name, found in psutil.net_if_addrs().items() if any(a.address == address for a in found)):
        if address == LOOPBACK:
            os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class Host:
    def __init__(self, log: Path, profile: bool, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # on another node; the paths that it is given are absolute
            os.chdir(folder)
        if sys.platform == "linux":  # to end with Ray even while it is stopped or stuck
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        _choose_interfaces()
        self.log_to(log, profile, f"has started on {own_address()}")
        self.target: Any = None
        gc.disable()  # until the first call, whose arguments bring the large imports: see `collector_paused`

    def log_to(self, log: Path, profile: bool, news: str) -> None:
        self.profiled = log if profile else None
        log.parent.mkdir(parents=True, exist_ok=True)  # an evaluation's logs are not on shared storage
        with log.open("a") as file:
            for descriptor in {1, 2, sys.stdout.fileno(), sys.stderr.fileno()}:
                os.dup2(file.fileno(), descriptor)
        print(f"Process {os.getpid()} {news}.", flush=True)

    def call(self, method: str, *args: Any) -> Any:
        if not gc.isenabled():
            gc.freeze()  # no later collection need look at them either
            gc.enable()
        try:
            with recording(self.profiled), span(method):
                if method == BUILD:
                    self.target = args[0](*args[1:])
                    return None
                return args[0](*args[1:]) if method == ASK else attrgetter(method)(self.target)(*args)
        except Exception:
            traceback.print_exc()
            raise
        finally:
            sys.stdout.flush()
            sys.stderr.flush()

    def hand_over(self, method: str, *args: Any) -> tuple[None, Any]:
        return None, self.call(method, *args)

    def pulse(self) -> int:
        """Answered by a thread of its own, while a call is running. An engine says how many samples it has to go."""
        return getattr(self.target, "unfinished", int)()
