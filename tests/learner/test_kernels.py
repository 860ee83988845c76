"""The hand-written backward passes against autograd in float64."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.learner import cpu_kernels
from grpo.learner.cpu_kernels import Linear
from grpo.learner.fused_layers import fuse_layers
from grpo.learner.head import Head, tiled_kl, tiled_logprobs
from tests.support.tiny import make_model

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True, scope="module", params=["default", "oneDNN"])
def library(request):
    """Both, whichever this processor would choose."""
    with mock.patch.object(
        cpu_kernels, "prefers_onednn", return_value=request.param == "oneDNN" and cpu_kernels.has_onednn()
    ):
        yield


def assert_close(ours, theirs, tolerance=2e-5):
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() <= tolerance * (1 + b.norm())


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**31),
    vocabulary=st.integers(1, 300),
    most=st.integers(1, 2000),
    scale=st.sampled_from([0.5, 1.0, 30.0]),
    trained=st.booleans(),
)
def test_the_tiled_head(seed, vocabulary, most, scale, trained):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(5, 8, requires_grad=True), torch.randn(vocabulary, 8, requires_grad=trained)
    rows, choices, given = torch.randint(5, (12,)), torch.randint(vocabulary, (12,)), torch.randn(12)
    rows[0], choices[0] = rows[1], choices[1]  # as for two samples that open alike
    table = (scale * hidden.double() @ weight.double().T).log_softmax(-1)
    expected = table[rows, choices], torch.distributions.Categorical(logits=table).entropy()[rows]
    head = Head(weight, scale, most)
    found, leaves = tiled_logprobs(head, hidden, rows, choices, False), [hidden, weight][: 1 + trained]
    assert_close(found, expected, 2e-5 * max(1, scale))
    gradients = (torch.autograd.grad((logprobs * given).sum(), leaves) for logprobs in (found[0], expected[0]))
    assert_close(wanted := next(gradients), next(gradients), 2e-5 * max(1, scale))
    for _ in range(2):
        (tiled_logprobs(head, hidden, rows, choices, True)[0] * given).sum().backward()
    assert_close([leaf.grad / 2 for leaf in leaves], wanted)
    assert trained or weight.grad is None


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**31),
    vocabulary=st.integers(1, 300),
    most=st.integers(1, 2000),
    scale=st.sampled_from([0.5, 30.0]),
)
def test_the_tiled_kl(seed, vocabulary, most, scale):
    torch.manual_seed(seed)
    sides = [(Head(torch.randn(vocabulary, size), scale, most), torch.randn(5, size)) for size in (8, 3)]
    tables = (scale * hidden.double() @ head.weight.double().T for head, hidden in sides)
    ours, theirs = (torch.distributions.Categorical(logits=table) for table in tables)
    expected = (ours.probs * (ours.logits - theirs.logits)).sum(-1), ours.entropy()
    assert_close(tiled_kl(*sides[0], *sides[1]), expected, 2e-5 * max(1, scale))
    assert not tiled_kl(*sides[0], *sides[0])[0].any()


@pytest.mark.parametrize("shape", [(1, 1), (7,), (1, 40), (2, 3), (), (0,)])
@pytest.mark.parametrize("sizes", [(24, 10), (1, 5), (5, 1)])
@pytest.mark.parametrize("bias", [False, True])
def test_the_linear_layer(shape, sizes, bias):
    layer, wide = Linear(*sizes, bias), torch.randn(*shape, 2 * sizes[0], requires_grad=True)
    inputs, leaves = wide[..., ::2], [wide, *layer.parameters()]
    found, expected = layer(inputs), inputs.double() @ layer.weight.double().T + (layer.bias if bias else 0)
    assert_close([found], [expected])
    for loss in (torch.sum, lambda outputs: outputs.sin().sum()):  # the first gives a gradient with strides of 0
        assert_close(*(torch.autograd.grad(loss(outputs), leaves, retain_graph=True) for outputs in (found, expected)))


@pytest.mark.parametrize(
    ("architecture", "options", "fused"),
    [
        ("llama", {}, 7),
        ("llama", {"rms_norm_eps": 0.5, "hidden_act": "swish"}, 7),
        ("llama", {"hidden_act": "gelu"}, 5),
        ("llama", {"mlp_bias": True}, 5),
        ("qwen3", {}, 11),  # It also normalises each head's queries and keys.
        ("gemma2", {}, 0),  # Its norm multiplies by 1 + weight.
        ("gpt2", {}, 0),
    ],
)
@pytest.mark.parametrize("frozen", ["nothing", "down_proj", "norm"])
def test_the_fused_layers(architecture, options, fused, frozen):
    model = make_model(architecture, **options).base_model.eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name).data.normal_(0, 0.2 if parameter.ndim > 1 else 1)
    exact, tokens, given = copy.deepcopy(model).double(), torch.randint(40, (2, 9)), torch.randn(2, 9, 64)
    fuse_layers(model)
    assert sum("forward" in vars(module) for module in model.modules()) == fused

    def outputs_and_gradients(model):
        states = model(tokens)[0]
        return states, *torch.autograd.grad((states * given).sum(), [p for p in model.parameters() if p.requires_grad])

    assert_close(outputs_and_gradients(model), outputs_and_gradients(exact), 2e-4)


@pytest.mark.parametrize("shape", [(0, 64), (64,)])
def test_the_fused_mlp_takes_no_token_and_a_lone_one(shape):
    mlp, states = make_model("llama").model.layers[0].mlp, torch.randn(shape, requires_grad=True)
    expected = torch.autograd.grad(mlp(states).sum(), [states, *mlp.parameters()])
    cpu_kernels.use_onednn(mlp)
    fuse_layers(mlp)
    assert_close(torch.autograd.grad(mlp(states).sum(), [states, *mlp.parameters()]), expected)
