"""The internals that rollout_workers/compat.py relies on are still where it looks for them."""

import inspect

import pytest
import torch

from rollout_workers.compat import GPT_OSS_EXPERTS, THREADS_ARE_VLLMS, inspecting_models_in_process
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


def test_attention_and_the_sampler_still_call_the_methods_that_are_replaced():
    """tests/rollout_workers/test_distinct_prefixes.py runs the rest of what sharing prefixes relies on."""
    from vllm.model_executor.layers.attention import attention

    assert ".impl.do_kv_cache_update(" in inspect.getsource(attention.unified_kv_cache_update)


def test_what_the_patches_for_gemma_3_use():
    from vllm.model_executor.models.gemma3_mm import Gemma3ForConditionalGeneration
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    assert isinstance(Gemma3ForConditionalGeneration.hf_to_vllm_mapper.orig_to_new_substr, dict)
    assert {"mm_req_doc_ranges", "causal"} <= CommonAttentionMetadata.__dataclass_fields__.keys()
    assert "self.is_mm_prefix_lm" in inspect.getsource(GPUModelRunner)


def test_a_reload_skips_the_tensors_that_are_named():
    from vllm.model_executor.model_loader.reload import layerwise, meta

    assert layerwise.SKIP_LOAD_TENSORS is meta.SKIP_LOAD_TENSORS
    assert "not in SKIP_TENSORS" in inspect.getsource(meta.restore_layer_on_meta)


def test_gpt_oss_takes_its_experts_one_by_one():
    from vllm.model_executor.models import gpt_oss

    assert set(GPT_OSS_EXPERTS.values()) <= gpt_oss._GPT_OSS_STREAMED_EXPERT_SUFFIX_TO_SHARD.keys()


def test_experts_are_still_packed_at_the_first_load_only():
    """If vLLM mends this, `repack_experts` would pack them twice."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    on_any_load, _, on_first_load = inspect.getsource(UnquantizedFusedMoEMethod._setup_kernel).partition(
        "if not is_weight_update:"
    )
    call = "fused_experts.process_weights_after_loading(layer)"
    assert (call in on_any_load, call in on_first_load) == (False, True)


@pytest.mark.parametrize(("mark", "threads"), [("", []), ("1", [1])])
def test_vllm_chooses_its_threads_only_with_the_mark(monkeypatch, mark, threads):
    from vllm.utils.torch_utils import set_torch_threads_for_runtime

    chosen = []
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setenv(THREADS_ARE_VLLMS, mark)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    set_torch_threads_for_runtime()
    assert chosen == threads
