"""Makes vLLM on a CPU compute each distinct prefix once in a pass.

vLLM shares only whole blocks of its cache. So each sample of a group reads the end of the prompt again, and samples
that agree so far are decoded side by side. Here the model gets one row for each distinct prefix. The row's keys and
values are written into the cache of every sample that has this prefix, and each draws its own token from the logits.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout_workers import compat


def share_prefixes(worker: Any) -> None:
    """`LLM.collective_rpc` runs this on each of vLLM's workers."""
    model = worker.model_runner.get_model()
    model.compute_logits = partial(_distinct_logits, model.compute_logits)
    if groups := compat.plain_attention_groups(worker):
        rows = DistinctRows(groups)
        model.register_forward_pre_hook(rows.select, with_kwargs=True)
        model.register_forward_hook(lambda _model, _inputs, states: rows.spread(states))
        compat.map_keys_and_values(worker, rows.spread)


def _distinct_logits(compute_logits: Callable[[Tensor], Tensor | None], states: Tensor) -> Tensor | None:
    """Rows that came from one prefix are equal to the bit."""
    firsts, copies = _distinct(_as_bytes(states))
    if len(firsts) == len(copies):
        return compute_logits(states)
    logits = compute_logits(states[firsts])
    return None if logits is None else logits.index_select(0, copies)  # with tensor parallelism, one rank has them


def _as_bytes(rows: Tensor) -> list[bytes]:
    return [row.tobytes() for row in rows.contiguous().view(torch.uint8).numpy()]


def _distinct(keys: Iterable[Hashable]) -> tuple[Tensor, Tensor]:
    """Where each distinct key first occurs, and for every key its index among those."""
    seen: dict[Hashable, int] = {}
    return torch.tensor([seen.setdefault(key, row) for row, key in enumerate(keys)]).unique(return_inverse=True)


class DistinctRows:
    """Numbers the prefixes, so that two rows have one number only if they continue the very same keys and values.

    Equal tokens are not enough, as the weights may have changed between the passes that computed them.
    """

    def __init__(self, groups: list[compat.AttentionGroup]) -> None:
        self.groups, self.numbers = groups, itertools.count()
        self.block_ends: dict[int, int] = {}  # the prefix that was last written into each block of the cache
        self.copies: Tensor | None = None  # for each row of this pass, the distinct one that stands for it

    def select(self, _model: Any, positional: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        """Leaves only the distinct rows in the model's inputs, and in what attention knows of the batch."""
        from vllm.forward_context import get_forward_context

        batches = get_forward_context().attn_metadata
        embedded = inputs.get("inputs_embeds")  # in a run with images, whose tokens all have one id
        tokens = inputs["input_ids"].tolist() if embedded is None else _as_bytes(embedded)
        firsts, copies = _distinct(self._prefixes(batches[self.groups[0].layers[0]], tokens))
        self.copies = None
        if len(firsts) == len(copies):
            return None
        self.copies = copies
        for group in self.groups:
            batches.update(dict.fromkeys(group.layers, _with_queries(firsts, batches[group.layers[0]], group)))
        chosen = {n: inputs[n][..., firsts] for n in ("input_ids", "positions") if inputs[n] is not None}
        return positional, inputs | chosen | ({} if embedded is None else {"inputs_embeds": embedded[firsts]})

    def spread(self, rows: Tensor) -> Tensor:
        return rows if self.copies is None else rows.index_select(0, self.copies)

    def _prefixes(self, batch: Any, tokens: Sequence[Hashable]) -> list[int]:
        size, tables, ends = self.groups[0].block_size, batch.block_table.numpy(), batch.query_start_loc.tolist()
        rows = [range(start, end) for start, end in itertools.pairwise(ends)]
        cached = [length - len(own) for length, own in zip(batch.seq_lens.tolist(), rows, strict=True)]
        prefixes, known = [0] * len(tokens), dict[tuple[int | None, Hashable], int]()
        # A sample's cached blocks may be ones that a sample with fewer fills in this very pass.
        for sample in sorted(range(len(rows)), key=cached.__getitem__):
            blocks = tables[sample, : (cached[sample] + len(rows[sample]) - 1) // size + 1].tolist()
            prefix = self.block_ends[blocks[(cached[sample] - 1) // size]] if cached[sample] else None
            for position, row in enumerate(rows[sample], cached[sample]):
                prefix = known.setdefault((prefix, tokens[row]), next(self.numbers))
                prefixes[row] = self.block_ends[blocks[position // size]] = prefix
        return prefixes


def _with_queries(rows: Tensor, batch: Any, group: compat.AttentionGroup) -> Any:
    """The batch with only these rows as queries. Each stretch of a sample's adjacent rows becomes a sequence."""
    ends = batch.query_start_loc[1:]
    samples = torch.bucketize(rows, ends, right=True)
    is_last = torch.ones(len(rows), dtype=torch.bool)
    is_last[:-1] = (rows.diff() != 1) | (samples.diff() != 0)
    samples = samples[is_last]
    lengths = batch.seq_lens[samples] - (ends[samples] - 1 - rows[is_last])
    starts = torch.nn.functional.pad(is_last.nonzero()[:, 0] + 1, (1, 0))
    return group.describe(batch, starts.int(), lengths.int(), batch.block_table[samples])
