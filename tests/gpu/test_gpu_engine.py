"""vLLM under its own asynchronous scheduler and model runner, against the naive log-probs."""

import pytest
import torch

from grpo.cluster.actors import Actor, ActorOptions
from grpo.cluster.placement import Resources
from grpo.cluster.runtime import local_ray
from grpo.config.rollout import RecoverySettings
from grpo.preflight.machines import why_no_vllm
from rollout_workers.types import EngineSpec
from rollout_workers.vllm_engine import VllmEngine
from tests.support.scheduling import check_versions_in_flight, check_what_is_given_up_leaves_no_trace
from tests.support.without_cuda import DEVICE, GpuLikeEngine

pytestmark = pytest.mark.skipif(bool(why_no_vllm(DEVICE)), reason="needs vLLM")


def test_samples_in_flight_outlast_syncs_and_dropped_ones_leave_no_trace(tiny, tmp_path):
    engine, gpus = (VllmEngine, 1) if torch.cuda.is_available() else (GpuLikeEngine, 0)
    options = {"cache_limit": 10 * 2**14, "in_flight": True, "arguments": {"enforce_eager": True}}
    with local_ray():
        worker = Actor("rollout-0", ActorOptions(Resources(1, gpus), tmp_path, RecoverySettings(call_timeout=200)))
        try:
            worker.build(engine, EngineSpec(str(tiny()), "float32", DEVICE, 96, 8, **options)).result()
            check_what_is_given_up_leaves_no_trace(worker, engine, tiny())
            check_versions_in_flight(worker, engine, tiny())
        finally:
            worker.stop()
