"""Attention over a prefix tree, in which a token sees only itself and its ancestors.

The dense mask works with any attention, at a cost of N² for a tree of N tokens. Two sparse forms cost much less:

- On a GPU, FlexAttention skips the blocks of the mask that are empty.
- On a CPU, the queries are cut into chunks. In depth-first order, all that a chunk sees before itself are ancestors of
  its first token. So each chunk is an ordinary attention problem, whose keys are that token's path and the chunk.
"""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import embedding, pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from grpo.learner.compat import attention_implementation, set_attention_implementation
from grpo.learner.packing import Pack, build_pack
from grpo.types import Trajectory

IMPLEMENTATION = "prefix_tree"
BLOCK = 128
MIN_CHUNK = 32
DENSE_UP_TO = 4 * BLOCK  # A tree this small has too few blocks to skip.
FLEX_TOLERANCE = 0.05  # of a tensor's norm. Rounding to bfloat16 gives about 0.01.
QKV = tuple[Tensor, Tensor, Tensor]


def tree_masks(pack: Pack, model: Any, dtype: torch.dtype, spans: Tensor | None = None) -> dict[str, Any]:
    """Returns the keyword arguments that make the model attend along the tree, and within `Vision.spans`."""
    is_sparse = has_tree_attention(model) and spans is None
    if is_sparse and not _uses_flex_attention(model):
        keys, bias = path_mask(pack, dtype)
        return {"attention_mask": bias, "path_keys": keys}
    if is_sparse and len(pack.token_ids) > DENSE_UP_TO:
        return {"attention_mask": block_mask(pack, model.device)}
    return {"attention_mask": dense_mask(pack, dtype, model.device, spans)}


def has_tree_attention(model: Any) -> bool:
    return attention_implementation(model) == IMPLEMENTATION


def allow_sparse_attention(model: Any) -> None:
    """Replaces SDPA only. A model that asks for eager attention does something in it that ours would leave out."""
    if attention_implementation(model) == "sdpa":
        _set_attention(model, IMPLEMENTATION, torch.compiler.disable(_attend))  # a compiled layer leaves it as it is


@torch.no_grad()
def why_no_flex_attention(model: Any, dtype: torch.dtype) -> str | None:
    """Compiles and tests the kernels, if the model's sparse attention needs them. The model is of no use afterwards."""
    if not has_tree_attention(model) or not _uses_flex_attention(model):
        return None
    # This tree has full, partial and empty blocks, and ends in the middle of one.
    branches = [Trajectory((0,) * 400 + (token,) * 300, (699,), (0.0,)) for token in (1, 2, 3)]
    pack, device = build_pack(branches, range(len(branches))), model.device
    attend = functools.partial(_attend_and_compare, dense_mask(pack, torch.float32, device))
    _set_attention(model, f"{IMPLEMENTATION}_test", attend)
    zeros = torch.zeros_like(pack.positions, device=device)[None]  # The tree may be deeper than the model's context.
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
            model.base_model(zeros, attention_mask=block_mask(pack, device), position_ids=zeros, use_cache=False)
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each raise errors of their own.
        traceback.print_exc()  # into the learner's log
        cause = " ".join(str(error).strip().split("\n\n")[0].split())
        return f"FlexAttention failed its test ({type(error).__name__}: {cause[:300]})"
    return None


def _uses_flex_attention(model: Any) -> bool:
    return model.device.type != "cpu"


def _set_attention(model: Any, name: str, function: Callable[..., Any]) -> None:
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, sdpa_mask)
    set_attention_implementation(model, name)


def dense_mask(pack: Pack, dtype: torch.dtype, device: torch.device, spans: Tensor | None = None) -> Tensor:
    """The mask is additive, as eager attention needs that and SDPA would otherwise convert it in every layer."""
    mask = torch.zeros(len(pack.token_ids), len(pack.token_ids), dtype=dtype, device=device)
    visible = pack.visibility(device)
    if spans is not None:
        spans = spans.to(device)
        visible |= (spans == spans[:, None]) & (spans > 0)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)[None, None]


def block_mask(pack: Pack, device: torch.device) -> BlockMask:
    """Builds FlexAttention's mask from the subtree ends in each block, without looking at any pair of tokens."""
    length = len(pack.token_ids)
    ends = pad(pack.subtree_ends, (0, -length % BLOCK)).to(device, torch.int32)
    min_end, max_end = ends.view(-1, BLOCK).aminmax(dim=1)
    keys = torch.arange(len(max_end), device=device)
    queries = keys[:, None]
    full = (keys < queries) & (min_end >= (queries + 1) * BLOCK)
    partial = (keys <= queries) & (max_end > queries * BLOCK) & ~full

    def counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks.int().argsort(dim=1, descending=True, stable=True)
        return blocks.sum(1).int()[None, None], order.int()[None, None]

    def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(
        *counts_and_indices(partial), *counts_and_indices(full), BLOCK, is_ancestor, seq_lengths=(length, length)
    )


def path_mask(pack: Pack, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the [chunks, K] tokens that each chunk attends to, and the additive [chunks, 1, chunk, K] mask."""
    length, chunk = len(pack.token_ids), query_chunk_size(pack)
    index = torch.arange(length)
    queries = pad(index, (0, -length % chunk), value=length - 1).view(-1, chunk)
    visible = (index <= queries[:, -1:]) & (pack.subtree_ends > queries[:, :1])
    keys = visible.int().argsort(dim=1, descending=True, stable=True)[:, : int(visible.sum(1).max())]
    is_ancestor = (keys[:, None] <= queries[..., None]) & (queries[..., None] < pack.subtree_ends[keys][:, None])
    bias = torch.zeros(is_ancestor.shape, dtype=dtype).masked_fill_(~is_ancestor, torch.finfo(dtype).min)
    return keys, bias[:, None]


def query_chunk_size(pack: Pack) -> int:
    """About half the tree's depth. Each chunk copies its keys and values, which makes at most three copies of each."""
    return MIN_CHUNK * (1 + int(pack.positions.max()) // (2 * MIN_CHUNK))


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """The attention function that transformers calls in each layer. The arguments from `tree_masks` choose the form."""
    if edit_qkv := options.pop("edit_qkv", None):  # a shared prefix records its keys and values, or puts them in front
        edited: QKV = edit_qkv(module, query, key, value)
        output, _ = _attend(module, *edited, attention_mask, **options)
        return output[:, -query.shape[2] :], None
    if (keys := options.get("path_keys")) is not None:
        return _attend_along_paths(query, key, value, keys, attention_mask, options.get("scaling")), None
    if not isinstance(attention_mask, BlockMask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Under autocast, the rotary embedding leaves queries and keys in float32.
    query, key, scale = query.to(value.dtype), key.to(value.dtype), options.get("scaling")
    with torch.autocast(query.device.type, enabled=False):
        output = _flex_kernel(query.device.type)(
            query, key, value, block_mask=attention_mask, scale=scale, enable_gqa=True
        )
    return output.transpose(1, 2).contiguous(), None


def _attend_and_compare(
    dense: Tensor, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    """`_attend`, which raises an error unless its output and gradients are those of the dense mask in float32.

    Only the shapes, strides and dtypes are the model's. Its own keys can be so large that rounding swamps a gradient.
    """
    generator = torch.Generator(query.device).manual_seed(0)
    inputs = [torch.empty_like(each).normal_(generator=generator).requires_grad_() for each in (query, key, value)]
    with torch.enable_grad():
        output, _ = _attend(module, inputs[0], inputs[1], inputs[2], attention_mask, **options)
        with torch.autocast(query.device.type, enabled=False):
            query, key, value = (each.to(output.dtype).float() for each in inputs)
            expected, _ = sdpa_attention_forward(module, query, key, value, dense, **options)
    upstream = torch.empty_like(output).normal_(generator=generator)
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, upstream.to(each.dtype))] for each in (output, expected))
    # A pass without a gradient, such as the reference's, has a kernel of its own.
    query, key, value = (each.detach() for each in inputs)
    inference, _ = _attend(module, query, key, value, attention_mask, **options)
    names = ("output", "query gradient", "key gradient", "value gradient", "output without a gradient")
    for name, found, wanted in zip(names, [*ours, inference], [*theirs, expected], strict=True):
        error = float((found.float() - wanted.float()).norm() / wanted.float().norm())
        if not error < FLEX_TOLERANCE:  # which is also true of NaN
            raise ValueError(f"its {name} differs from the dense mask's by {error:.0%}")
    return inference, None


@functools.cache
def _flex_kernel(device: str) -> Any:
    """On a CPU it is not compiled, so it computes every pair of tokens and serves only to test the mask."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True) if device == "cuda" else flex_attention


def _attend_along_paths(
    query: Tensor, key: Tensor, value: Tensor, path_keys: Tensor, bias: Tensor, scale: float | None
) -> Tensor:
    """Takes queries, keys and values of shape [1, heads, N, size], and returns [1, N, heads, size]."""
    length, (chunks, _, chunk, _) = query.shape[2], bias.shape
    queries = pad(query[0].transpose(0, 1), (0, 0, 0, 0, 0, chunks * chunk - length))
    # Of the ways to pick rows, an embedding has the fastest backward pass.
    rows = (embedding(path_keys.flatten(), states[0].transpose(0, 1).flatten(1)) for states in (key, value))
    keys, values = (each.unflatten(1, (key.shape[1], -1)) for each in rows)
    q, k, v = (states.float().unflatten(0, (chunks, -1)).transpose(1, 2) for states in (queries, keys, values))
    with torch.autocast("cpu", enabled=False):  # torch's kernel takes twice as long in bfloat16
        output = scaled_dot_product_attention(q, k, v, bias.float(), scale=scale, enable_gqa=True)
    return output.to(value.dtype).transpose(1, 2).flatten(0, 1)[None, :length]
