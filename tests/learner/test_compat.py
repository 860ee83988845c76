"""Each private name that the learner uses still exists in its library, and still does what the learner needs."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaForCausalLM, modeling_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from grpo.learner import compat, weights
from grpo.learner.cpu_kernels import has_onednn
from tests.support.tiny import make_model

pytestmark = pytest.mark.quick
TOKENS = torch.tensor([[1, 9, 8]])


@pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
def test_onednn_computes_a_linear_layer():
    left, right, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    torch.testing.assert_close(compat.onednn_linear(left, right, bias), left @ right.T + bias)


def test_each_layer_calls_the_attention_that_was_set():
    model, calls = make_model("llama"), []
    assert compat.attention_implementation(model) == "sdpa"
    AttentionInterface.register("counted", lambda *a, **k: calls.append(1) or sdpa_attention_forward(*a, **k))
    compat.set_attention_implementation(model, "counted")
    model(TOKENS)
    assert (compat.attention_implementation(model), len(calls)) == ("counted", 2)


def test_a_recurrent_model_is_recognised():
    assert compat.is_recurrent(make_model("mamba"))
    assert not compat.is_recurrent(make_model("llama"))


def test_a_model_with_remote_code_is_recognised():
    class Custom(LlamaForCausalLM):
        pass

    model = make_model("llama")
    Custom.register_for_auto_class(AutoModelForCausalLM)  # as transformers does when it loads such code
    assert compat.has_remote_code(Custom(model.config))
    assert not compat.has_remote_code(model)


def test_a_partly_loaded_model_gets_no_device_hooks(tiny):
    dispatch = modeling_utils.accelerate_dispatch
    with compat.without_device_hooks():
        model = AutoModelForCausalLM.from_pretrained(tiny("llama"), device_map={"": "cpu", "model.layers.1": "meta"})
    assert [next(layer.parameters()).is_meta for layer in model.model.layers] == [False, True]
    assert not any("forward" in vars(module) for module in model.modules())  # a hook replaces it
    assert not hasattr(model, "hf_device_map")
    assert modeling_utils.accelerate_dispatch is dispatch


def test_an_adapter_that_is_off_adds_nothing_and_stays_trainable():
    model = inject_adapter_in_model(LoraConfig(target_modules=["q_proj"], init_lora_weights=False), make_model("llama"))
    layer, inputs = model.model.layers[0].self_attn.q_proj, torch.randn(2, 64)
    for enabled in (False, True):
        compat.set_adapter_enabled(layer, enabled)
        assert torch.equal(layer(inputs), layer.base_layer(inputs)) != enabled
        assert all(parameter.requires_grad for parameter in layer.lora_A.parameters())


@torch._dynamo.config.patch(recompile_limit=1)  # monkeypatch would leave the setting deleted
def test_the_limit_on_compiled_variants_can_be_raised():
    compat.allow_compiled_variants(12)
    graphs = []
    times = torch.compile(lambda x, text: x * len(text), backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.compiler.set_stance("default"):  # an engine in this process may have turned compiling off
        for length in range(12):
            times(TOKENS, "a" * length)
    assert len(graphs) == 12


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_bucket_for_cuda_ipc_is_a_copy_that_is_made_without_expandable_segments(monkeypatch, variable):
    asked, seen, settings = (
        "expandable_segments:True,max_split_size_mb:512",
        [],
        torch._C._accelerator_getAllocatorSettings,
    )
    before, clone = settings(), torch.Tensor.clone
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv(variable, asked)
    monkeypatch.setattr(torch.Tensor, "clone", lambda *a, **k: seen.append(settings()) or clone(*a, **k))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(weights, "gpu_id", lambda: "gpu")
    monkeypatch.setattr(weights, "reduce_tensor", lambda tensor: (None, tensor))
    tied = torch.randn(3, 4).T
    try:
        first, second = (handle["gpu"] for handle in weights.IpcSender().pack({"a": tied, "b": tied}).ipc_handles)
        assert (seen, settings()) == ([f"{asked},expandable_segments:False"], asked)
    finally:
        torch._C._accelerator_setAllocatorSettings(before)
    assert (first is second, first.is_contiguous(), first.data_ptr() == tied.data_ptr()) == (True, True, False)
    assert torch.equal(first, tied)


@torch._functorch.config.patch(donated_buffer=True)
@torch.compiler.set_stance("default")
def test_a_compiled_backward_pass_can_be_repeated():
    inputs = torch.randn(4, 4, requires_grad=True)
    function = torch.compile(lambda x: (x @ x).sin() @ x, backend="aot_eager")
    (expected,) = torch.autograd.grad(function(inputs).sum(), inputs)
    with pytest.raises(RuntimeError, match="donated"):
        torch.autograd.grad(function(inputs).sum(), inputs, retain_graph=True)
    compat.allow_repeated_backward()
    total = function(inputs).sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, inputs, retain_graph=True)[0], expected)
