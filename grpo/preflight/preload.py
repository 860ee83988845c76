"""Starts the actors' imports before the run is planned. The driver must be able to import this module without torch."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator

import psutil

from grpo.cluster.actors import actor_environment
from grpo.cluster.fork_server import fork_server
from grpo.cluster.placement import Machine, allowed_cores
from grpo.cluster.runtime import cluster_address, is_connected
from grpo.config.schema import Config
from grpo.preflight.placement import placements

# vLLM and transformers import these if they can, for work that no actor gives them. Ray must wait for the fork.
# scikit-learn would fail without scipy.
HIDDEN = ("ray", "scipy", "sklearn")
VLLM_MODULES = ("vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "rollout_workers.vllm_receiver")


def preloading(
    config: Config, with_learner: bool = True, with_engines: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Runs a fork server for a private Ray on a CPU. CUDA does not survive a fork, and nor do macOS's libraries.

    Only torch can tell the devices and the threads, so they are guessed. After a wrong guess, actors start as usual.
    """
    has_gpu = os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    if sys.platform != "linux" or has_gpu or cluster_address(config.cluster) or is_connected():
        return contextlib.nullcontext()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = min(allowed_cores(), int(asked) if asked.isdecimal() else psutil.cpu_count(logical=False) or 1)
    (placement,) = placements(config, [Machine("this machine", cores, memory=0)], with_learner)
    engine, resources = (config.rollout.engine, placement.worker) if with_engines else ("none", placement.learner)
    return fork_server(actor_environment(resources), f"{__name__}:import_libraries", engine)


def import_libraries(engine: str) -> None:
    """It must compute nothing, as OpenMP's threads would be missing in a fork."""
    with _hiding(HIDDEN):
        import grpo.learner.learner  # noqa: F401
        from rollout_workers.engine import vllm_device, vllm_installed
        from rollout_workers.vllm_engine import ENVIRONMENT

        if engine in ("auto", "vllm") and vllm_installed() and vllm_device() == "cpu":
            os.environ.update(ENVIRONMENT)
            for module in VLLM_MODULES:
                importlib.import_module(module)


@contextlib.contextmanager
def _hiding(packages: tuple[str, ...]) -> Iterator[None]:
    sys.modules.update(dict.fromkeys(packages))  # type: ignore[arg-type]  # None makes an import fail
    yield
    for name in packages:
        del sys.modules[name]
