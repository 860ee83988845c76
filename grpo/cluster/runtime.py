"""Starts a private Ray on this machine, or joins a cluster that somebody else has started.

A private Ray listens on loopback only and makes no outside contact. Ray's defaults do both, so most of the settings
here exist to turn those off.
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

from grpo.cluster import compat
from grpo.cluster.cleanup import kill_ray_processes, private_folder
from grpo.config.rollout import ClusterSettings
from grpo.errors import ActorError, ClusterError, logger

SHUTDOWN_SECONDS = 10
CONNECT_SECONDS = 10
WATCH_SECONDS = 2
MIN_OBJECT_STORE = 128 * 2**20
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # `ray job submit` sets it
CLIENT_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call after the shutdown would start a Ray with none of these settings
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
ENVIRONMENT = CLIENT_ENVIRONMENT | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this is what keeps Linux off the LAN address
    "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",  # with a small /dev/shm, as in Docker, use a file instead
    "RAY_ENABLE_MAC_LARGE_OBJECT_STORE": "1",  # the store holds weights, often more than macOS's 2 GB default
    "RAY_event_stats": "0",  # or Ray's logs in the temporary folder grow for as long as the run lasts
    "RAY_worker_niceness": "0",  # by default it is 15, and any other busy process starves the run
    "RAY_worker_maximum_startup_concurrency": str(os.cpu_count() or 1),  # or the actors start one after another
    "RAY_free_objects_period_milliseconds": "0",  # so that a sync's buckets reuse the same few pages of the store
    # The raylet often asks for its own object store a moment too soon, and would then sleep for a second.
    "RAY_raylet_client_connect_timeout_milliseconds": "100",
    "RAY_raylet_client_num_connect_attempts": "100",
    # Other users of the machine can reach loopback too. Ray caches the token, so a process keeps one.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
}


def cluster_address(settings: ClusterSettings) -> str | None:
    return settings.address or ("auto" if JOB_VARIABLE in os.environ else None)


@contextlib.contextmanager
def running_ray(settings: ClusterSettings, object_store_bytes: int = 0) -> Iterator[None]:
    """Joins the config's cluster for the length of the block. If it names none, a private Ray is started."""
    with joined_cluster(settings), local_ray(object_store_bytes):
        yield


@contextlib.contextmanager
def joined_cluster(settings: ClusterSettings) -> Iterator[None]:
    """Does nothing if the config names no cluster, or if this process is connected already."""
    address = cluster_address(settings)
    if not address or is_connected():
        yield
        return
    with environment(CLIENT_ENVIRONMENT):
        import ray

        try:
            _connect(address)
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def local_ray(object_store_bytes: int = 0) -> Iterator[None]:
    """Runs Ray for the length of the block. A Ray that the caller already started is used and left running."""
    if is_connected():
        yield
        return
    with environment(ENVIRONMENT), private_folder() as private:
        import ray

        compat.keep_to_this_machine()
        # Even with usage statistics off, Ray asks the cloud metadata addresses where it is running,
        # unless it finds this file in its home folder.
        Path(private, "ray_bootstrap_config.yaml").write_text("{}")
        real_home = str(Path.home())
        try:
            with environment({"HOME": private}), _starting_in(private), compat.without_extra_daemons():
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
            with _watching_raylet():
                yield
        finally:
            _shut_down(private)


def check_cluster() -> None:
    """Without its two daemons, Ray answers no call, and after a minute it ends the driver without a word."""
    for name, status in compat.dead_daemons().items():
        if name in ("gcs_server", "raylet"):
            raise ActorError(f"Ray's {name} has ended, with status {status}.")


@contextlib.contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block."""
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


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _connect(address: str) -> None:
    import ray

    try:
        if address != "auto":  # Ray would go on trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host, int(port)), CONNECT_SECONDS).close()
        with tempfile.TemporaryDirectory() as empty, _starting_in(empty):
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"cluster.address: cannot join Ray at {address}: {error}\n"
            "Run this on one of the cluster's nodes, or through `ray job submit`."
        ) from error


@contextlib.contextmanager
def _starting_in(folder: str) -> Iterator[None]:
    """The surroundings for `ray.init`: a folder of ours as the current one, and SIGTERM blocked.

    Ray puts the current folder first on each worker's import path, where a user's `rewards.py` would hide a package.
    A scheduler sends SIGTERM to every process of a job, and Ray's must survive it until a checkpoint is saved.
    """
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # child processes inherit the mask
    try:
        with contextlib.chdir(folder), compat.without_sigterm_handler():
            yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's C++ core installs a handler too
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _watching_raylet() -> Iterator[None]:
    """A call to the object store has no deadline. If the raylet hangs, only the end of its process ends that wait.

    Ray then ends the waiting driver without a word, so the cause is given first.
    """

    def watch() -> None:
        while not is_over.wait(WATCH_SECONDS):
            if compat.is_marked_dead(WATCH_SECONDS):
                logger.warning("Ray's raylet does not answer, so the run ends. Resume it from its last checkpoint.")
                compat.kill_raylet()
                return

    is_over, thread = threading.Event(), threading.Thread(target=watch, name="raylet", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _shut_down(private: str) -> None:
    import ray

    compat.on_shutdown(lambda: kill_ray_processes(private))
    # Ray first disconnects from its daemons, and would wait for ever on one that hangs.
    deadline = threading.Timer(SHUTDOWN_SECONDS, kill_ray_processes, [private])
    deadline.start()
    try:
        ray.shutdown()
    finally:
        deadline.cancel()
