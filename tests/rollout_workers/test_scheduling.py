"""vLLM's asynchronous scheduler, which is its default on a GPU, run on a CPU. tests/gpu has the same checks."""

import shutil
import sysconfig

import pytest

from grpo.cluster.actors import Actor
from rollout_workers.types import EngineSpec
from tests.support.processes import actor_options
from tests.support.runs import needs_vllm
from tests.support.scheduling import check_versions_in_flight, check_what_is_given_up_leaves_no_trace
from tests.support.without_cuda import GpuLikeEngine

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]


@pytest.fixture
def start(tiny, tmp_path):
    worker = Actor("rollout-0", actor_options(tmp_path))

    def build(in_flight):
        spec = EngineSpec(str(tiny()), "float32", "cpu", 96, 8, cache_limit=10 * 2**14, in_flight=in_flight)
        worker.build(GpuLikeEngine, spec).result()
        return worker

    yield build
    worker.stop()


def test_each_token_is_labelled_with_the_weights_that_drew_it(start, tiny):
    check_versions_in_flight(start(in_flight=True), GpuLikeEngine, tiny())


@pytest.mark.parametrize("in_flight", [False, True])
def test_what_is_given_up_leaves_no_trace(start, tiny, in_flight):
    check_what_is_given_up_leaves_no_trace(start(in_flight), GpuLikeEngine, tiny())


def test_the_engine_finds_the_pinned_ninja_without_an_activated_environment(start):
    assert start(False).run(shutil.which, "ninja").result() == f"{sysconfig.get_path('scripts')}/ninja"
