"""The internals that rollout_workers/compat.py relies on are still where it looks for them."""

import inspect

from rollout_workers.compat import inspecting_models_in_process
from tests.support.runs import needs_vllm

pytestmark = needs_vllm


def test_models_are_inspected_through_the_function_that_is_replaced():
    from vllm.model_executor.models import registry

    original = registry._run_in_subprocess
    assert "_run_in_subprocess(" in inspect.getsource(registry._LazyRegisteredModel)
    with inspecting_models_in_process():
        assert registry._run_in_subprocess(lambda: registry) is registry  # which could not come from another process
    assert registry._run_in_subprocess is original


def test_the_model_runner_has_what_the_patches_use():
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    source = inspect.getsource(GPUModelRunner)
    for name in ("def get_model(", "def sample_tokens(", "self.discard_request_mask.np", "self.input_batch.generators"):
        assert name in source
