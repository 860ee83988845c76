"""Hashes of an engine's own tensors, by which the sync's self-test sees whether each one has arrived.

Engines fuse several of a checkpoint's tensors into one, so each row of a matrix, and each element of a vector, has a
hash of its own. vLLM's own checksums cover whole tensors, and miss the weights that it repacks on a CPU.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Changes:
    """The names of an engine's tensors, by how they compare with their fingerprints."""

    changed: list[str]  # those in which some row differs
    unchanged: list[str]  # the others
    old_rows: list[str]  # those in which some row is the same, and is no padding

    @property
    def stale(self) -> list[str]:
        return list(dict.fromkeys(self.old_rows + self.unchanged))

    @classmethod
    def join(cls, by_device: Sequence["Changes"]) -> "Changes":
        """With tensor parallelism a device's whole share may be padding, as when only the first one adds a bias."""
        changed = dict.fromkeys(name for each in by_device for name in each.changed)
        unchanged = dict.fromkeys(name for each in by_device for name in each.unchanged if name not in changed)
        old_rows = dict.fromkeys(name for each in by_device for name in each.old_rows)
        return cls(list(changed), list(unchanged), list(old_rows))


class Fingerprints:
    def __init__(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self.hashes = {name: row_hashes(tensor) for name, tensor in tensors}

    def compare(self, tensors: Iterable[tuple[str, Tensor]]) -> Changes:
        changes = Changes([], [], [])
        for name, tensor in tensors:
            before = self.hashes[name]
            same = row_hashes(tensor) == before
            (changes.unchanged if same.all() else changes.changed).append(name)
            is_padding = (before == 0) & (tensor.ndim > 1)  # a row of zeros
            if (same & ~is_padding).any():
                changes.old_rows.append(name)
        return changes


@torch.no_grad()
def row_hashes(tensor: Tensor) -> Tensor:
    """Each row's bits, times random odd numbers, are added up modulo 2⁶⁴. A row of zeros gives zero."""
    rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(-1, 1)
    factors = torch.randint(2**62, rows.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    factors = (2 * factors + 1).to(tensor.device)
    chunks = rows.split(max(1, CHUNK_ELEMENTS // len(factors)))
    # Adding zero turns −0 into 0, as merging an adapter does.
    return torch.cat([((chunk.float() + 0.0).view(torch.int32) * factors).sum(1) for chunk in chunks]).cpu()
