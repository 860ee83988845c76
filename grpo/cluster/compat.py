"""Every use of Ray's private names. tests/cluster/test_compat.py fails when one of them moves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


def keep_to_this_machine() -> None:
    """Ray reads these two settings from the environment on import, which the user's program may have done already."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


def without_sigterm_handler() -> contextlib.AbstractContextManager[None]:
    """Keeps `ray.init` from installing its SIGTERM handler, which would end the driver before it has saved."""
    from ray._private import utils

    return _disabled(utils, "set_sigterm_handler")


def without_extra_daemons() -> contextlib.AbstractContextManager[None]:
    """One machine needs no autoscaler, log forwarder or API server. Each is a Python process that imports Ray."""
    from ray._private.node import Node

    return _disabled(Node, "start_monitor", "start_log_monitor", "start_api_server")


@contextlib.contextmanager
def _disabled(owner: Any, *functions: str) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in functions}
    try:
        for name in functions:
            setattr(owner, name, lambda *args, **kwargs: None)
        yield
    finally:
        for name, original in originals.items():
            setattr(owner, name, original)


def _local_node() -> Any:
    from ray._private import worker

    return worker._global_node


def dead_daemons() -> dict[str, int]:
    """The exit status of each of Ray's daemons that this process started and that has ended, by name."""
    node = _local_node()
    return {name: process.returncode for name, process in node.dead_processes()} if node else {}


def is_marked_dead(timeout: float) -> bool:
    """Ray marks the local node as dead when its raylet has missed heartbeats for about a minute."""
    import ray

    node = _local_node()
    try:
        return not any(node.get_gcs_client().check_alive([ray.NodeID.from_hex(node.node_id)], timeout))
    except ray.exceptions.RpcError:  # the gcs_server does not answer, which says nothing of the raylet
        return False


def kill_raylet() -> None:
    _local_node().all_processes["raylet"][0].process.kill()


def on_shutdown(kill_daemons: Callable[[], None]) -> None:
    """Makes `ray.shutdown` call this function. By itself it would send SIGTERM, which our daemons block."""
    if node := _local_node():
        original = node.kill_all_processes

        def kill_all_processes(**_: Any) -> None:
            kill_daemons()
            original(check_alive=False, wait=True)

        node.kill_all_processes = kill_all_processes


def gpu_query() -> Callable[[], dict[str, Any]]:
    """Returns a Ray task's function that describes a node's first GPU. It uses NVML, so no GPU has to be free."""

    def describe_gpu() -> dict[str, Any]:
        from ray._private.thirdparty import pynvml

        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        return {
            "gpu_name": str(pynvml.nvmlDeviceGetName(gpu)),
            "gpu_memory": pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
            "has_bfloat16": pynvml.nvmlDeviceGetCudaComputeCapability(gpu)[0] >= 8,
        }

    return describe_gpu
