"""MERGED: A prefix tree's attention: dense, or at a cost that follows the tree, which on a GPU is FlexAttention.

Attention over a prefix tree on a CPU, at a cost that follows the tree's depth and not its size.

In depth-first order, whatever a run of tokens sees before itself is an ancestor of its first token. So each run is
an ordinary attention problem, whose keys are that token's path and the run itself.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from grpo.learner.packing import Pack

LEAST_RUN = 32


def run_length(pack: Pack) -> int:
    """Each run has its own copy of its keys and values. At half the depth, that is at most three of each."""
    return LEAST_RUN * (1 + int(pack.positions.max()) // (2 * LEAST_RUN))


def path_mask(pack: Pack, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The [runs, K] tokens that each run looks at, and the additive [runs, 1, run, K] mask on them."""
    length, run = len(pack.token_ids), run_length(pack)
    index = torch.arange(length)
    queries = pad(index, (0, -length % run), value=length - 1).view(-1, run)
    visible = (index <= queries[:, -1:]) & (pack.subtree_ends > queries[:, :1])
    keys = visible.int().argsort(dim=1, descending=True, stable=True)[:, : int(visible.sum(1).max())]
    is_ancestor = (keys[:, None] <= queries[..., None]) & (queries[..., None] < pack.subtree_ends[keys][:, None])
    bias = torch.zeros(is_ancestor.shape, dtype=dtype).masked_fill_(~is_ancestor, torch.finfo(dtype).min)
    return keys, bias[:, None]


def attend_along_paths(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor, bias: Tensor, scale: float | None
) -> Tensor:
    """[1, heads, N, size] each, to [1, N, heads, size]."""
    length, (runs, _, run, _) = query.shape[2], bias.shape
    queries = pad(query[0].transpose(0, 1), (0, 0, 0, 0, 0, runs * run - length))
    keys, values = (states[0].transpose(0, 1).index_select(0, seen.flatten()) for states in (key, value))
    by_run = [states.unflatten(0, (runs, -1)).transpose(1, 2) for states in (queries, keys, values)]
    output = scaled_dot_product_attention(by_run[0], by_run[1], by_run[2], bias, scale=scale, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1)[None, :length]


NAME = "prefix_tree"
BLOCK = 128
DENSE_UP_TO = 4 * BLOCK  # so small a tree has few blocks to skip


def dense_mask(pack: Pack, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Additive, which eager attention needs and which SDPA would otherwise rebuild in every layer."""
    mask = torch.zeros(len(pack.token_ids), len(pack.token_ids), dtype=dtype, device=device)
    return mask.masked_fill_(~pack.visibility(device), torch.finfo(dtype).min)[None, None]


def block_mask(pack: Pack, device: torch.device) -> BlockMask:
    """Made from each block's subtree ends, without ever looking at a pair of tokens."""
    length = len(pack.token_ids)
    ends = torch.nn.functional.pad(pack.subtree_ends, (0, -length % BLOCK)).to(device, torch.int32)
    least, most = ends.view(-1, BLOCK).aminmax(dim=1)
    keys = torch.arange(len(most), device=device)
    queries = keys[:, None]
    full = (keys < queries) & (least >= (queries + 1) * BLOCK)
    partly = (keys <= queries) & (most > queries * BLOCK) & ~full

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks.int().argsort(dim=1, descending=True, stable=True)
        return blocks.sum(1).int()[None, None], order.int()[None, None]

    def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(*listed(partly), *listed(full), BLOCK, is_ancestor, seq_lengths=(length, length))


def tree_masks(pack: Pack, model: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Arguments for the model, which hands them on to each layer's attention."""
    is_sparse = model.config.get_text_config()._attn_implementation == NAME
    if is_sparse and model.device.type == "cpu":
        keys, bias = path_mask(pack, dtype)
        return {"attention_mask": bias, "path_keys": keys}
    if is_sparse and len(pack.token_ids) > DENSE_UP_TO:
        return {"attention_mask": block_mask(pack, model.device)}
    return {"attention_mask": dense_mask(pack, dtype, model.device)}


def allow_sparse_attention(model: Any) -> None:
    """Only in place of SDPA: a model that asks for eager attention adds something to it."""
    if (config := model.config.get_text_config())._attn_implementation == "sdpa":
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, sdpa_mask)
        config._attn_implementation = NAME


@functools.cache
def _kernel(device: str) -> Any:
    """Uncompiled, it computes every pair, and serves only to test the mask."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True) if device == "cuda" else flex_attention


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    if (keys := options.get("path_keys")) is not None:
        return attend_along_paths(query, key, value, keys, attention_mask, options.get("scaling")), None
    if not isinstance(attention_mask, BlockMask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Under autocast, the rotary embedding leaves queries and keys in float32.
    query, key, scale = query.to(value.dtype), key.to(value.dtype), options.get("scaling")
    with torch.autocast(query.device.type, enabled=False):
        output = _kernel(query.device.type)(query, key, value, block_mask=attention_mask, scale=scale, enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None
