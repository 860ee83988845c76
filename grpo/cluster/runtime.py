"""MERGED: Joining a Ray cluster that somebody else has started.

Starts a private Ray on this machine: on loopback only, and with no outside contact.
"""

import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from grpo.cluster.cleanup import end_processes, private_folder
from grpo.config.rollout import ClusterSettings
from grpo.errors import ActorError, ClusterError

SHUTDOWN_SECONDS = 10
MIN_OBJECT_STORE = 128 * 2**20
CLIENT_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call after the shutdown would start a Ray with none of these settings
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
ENVIRONMENT = CLIENT_ENVIRONMENT | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps Linux off the LAN address
    "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",  # with a small /dev/shm, as in Docker, use a file instead
    "RAY_ENABLE_MAC_LARGE_OBJECT_STORE": "1",  # it holds the weights, often more than macOS's 2 GB default
    "RAY_event_stats": "0",  # or its logs in the temporary folder grow for as long as the run lasts
    "RAY_worker_niceness": "0",  # by default it is 15, and any other busy process starves the run
    # Other users of the machine can reach loopback too. Ray caches the token, so a process keeps one.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
}


@contextlib.contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def local_ray(object_store_bytes: int = 0) -> Iterator[None]:
    """Runs Ray for the length of the block. A Ray that the caller already started is used and left running."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with environment(ENVIRONMENT), private_folder() as private:
        import ray
        from ray._private import ray_constants

        # Both were read from the environment on import, which the caller may have done already.
        ray_constants.ENABLE_RAY_CLUSTER = False
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        # Even with usage statistics off, Ray asks the cloud metadata addresses where it is running,
        # unless it finds this file in its home folder.
        Path(private, "ray_bootstrap_config.yaml").write_text("{}")
        real_home = str(Path.home())
        try:
            # Ray puts the current folder first on each worker's import path, where a user's
            # `rewards.py` or `datasets.py` would hide a package.
            with environment({"HOME": private}), contextlib.chdir(private), sigterm_is_ours(), _fewer_daemons():
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=0,  # or Ray starts an idle worker for each core; the actors reserve none
                    object_store_memory=object_store_bytes + MIN_OBJECT_STORE,
                    # vLLM leaves a file in the temporary folder each time it starts.
                    runtime_env={"env_vars": {"HOME": real_home, "TMPDIR": private}},
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=private,
                )
            yield
        finally:
            _shut_down(private)


@contextlib.contextmanager
def sigterm_is_ours() -> Iterator[None]:
    """A scheduler sends SIGTERM to every process of a job. Ray's must outlast it, until a checkpoint is saved."""
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # which they inherit
    try:
        with mock.patch("ray._private.utils.set_sigterm_handler"):
            yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's core sets one too
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _fewer_daemons() -> contextlib.AbstractContextManager[Any]:
    """One machine needs no autoscaler, log forwarder or API server. Each is a Python process that imports Ray."""
    unneeded = ("start_monitor", "start_log_monitor", "start_api_server")
    return mock.patch.multiple("ray._private.node.Node", **dict.fromkeys(unneeded, mock.DEFAULT))


def _own_node() -> Any:
    from ray._private import worker

    return worker._global_node


def _shut_down(private: str) -> None:
    import ray

    if node := _own_node():
        gently = node.kill_all_processes  # which asks each process to end, and waits for it

        def at_once(**_: Any) -> None:
            end_processes(private)
            gently(check_alive=False, wait=True)

        node.kill_all_processes = at_once
    # It takes its leave of the daemons first, and would wait for ever on one that hangs.
    deadline = threading.Timer(SHUTDOWN_SECONDS, end_processes, [private])
    deadline.start()
    try:
        ray.shutdown()
    finally:
        deadline.cancel()


def check_cluster() -> None:
    """Without its two daemons, Ray answers no call, and after a minute it ends the driver without a word."""
    for name, process in _own_node().dead_processes() if _own_node() else []:
        if name in ("gcs_server", "raylet"):
            raise ActorError(f"Ray's {name} has ended, with status {process.returncode}.")


JOB_MARK = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # `ray job submit` sets it
CONNECT_SECONDS = 10


def cluster_address(settings: ClusterSettings) -> str | None:
    return settings.address or ("auto" if JOB_MARK in os.environ else None)


@contextlib.contextmanager
def running_ray(settings: ClusterSettings, object_store_bytes: int = 0) -> Iterator[None]:
    with joined(settings), local_ray(object_store_bytes):
        yield


@contextlib.contextmanager
def joined(settings: ClusterSettings) -> Iterator[None]:
    """Does nothing without a cluster, or if this process is connected already."""
    address = cluster_address(settings)
    if not address or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        yield
        return
    with environment(CLIENT_ENVIRONMENT):
        import ray

        try:
            _connect(address)
            yield
        finally:
            ray.shutdown()


def _connect(address: str) -> None:
    import ray

    try:
        if address != "auto":  # Ray would go on trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host, int(port)), CONNECT_SECONDS).close()
        # Ray puts the current folder on each worker's import path, where a user's files would hide packages.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty), sigterm_is_ours():
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"cluster.address: cannot join Ray at {address}: {error}\n"
            "Run this on one of the cluster's nodes, or through `ray job submit`."
        ) from error
