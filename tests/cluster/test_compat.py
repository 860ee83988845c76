"""The private names that grpo/cluster/compat.py relies on are still where it looks for them."""

import inspect

import pytest
import ray
from ray._private import ray_constants, utils, worker
from ray._private.node import Node
from ray._private.thirdparty import pynvml

from grpo.cluster import compat

pytestmark = pytest.mark.quick


def test_the_settings_that_are_overwritten_exist():
    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert isinstance(ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV, bool)


def test_the_functions_that_are_disabled_are_still_called_and_are_put_back():
    assert "utils.set_sigterm_handler(" in inspect.getsource(worker)
    for name in ("start_monitor", "start_log_monitor", "start_api_server"):
        assert f"self.{name}(" in inspect.getsource(Node)
    before = utils.set_sigterm_handler, Node.start_monitor
    with compat.without_sigterm_handler(), compat.without_extra_daemons():
        assert (utils.set_sigterm_handler(None), Node.start_monitor(None)) == (None, None)
    assert (utils.set_sigterm_handler, Node.start_monitor) == before


def test_the_local_node_can_be_watched_and_ended():
    assert "_global_node.kill_all_processes(" in inspect.getsource(worker.shutdown)
    inspect.signature(Node.kill_all_processes).bind(None, check_alive=False, wait=True)
    inspect.signature(Node.dead_processes).bind(None)
    assert ray_constants.PROCESS_TYPE_RAYLET == "raylet"
    assert isinstance(Node.node_id, property)
    assert all(map(callable, (Node.get_gcs_client, ray._raylet.InnerGcsClient.check_alive)))


def test_rays_copy_of_nvml_has_the_functions_that_describe_a_gpu():
    used = [name for name in compat.gpu_query().__code__.co_names if name.startswith("nvml")]
    assert len(used) == 5
    assert [name for name in used if not hasattr(pynvml, name)] == []
