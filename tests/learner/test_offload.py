"""Offloading into slabs. Only the pinning itself needs a GPU."""

import pytest
import torch

from grpo.learner import offload
from grpo.learner.offload import Offloader

pytestmark = pytest.mark.quick
SLAB = 256


@pytest.fixture
def offloader(monkeypatch):
    monkeypatch.setattr(offload, "SLAB_BYTES", SLAB)
    return Offloader(torch.device("cpu"))


def pinned(offloader):
    """What torch's pinned allocator would take, which rounds each allocation up to a power of two."""
    storages = {piece.untyped_storage() for slices in offloader.offloaded.values() for piece in slices}
    return sum(2 ** (storage.nbytes() - 1).bit_length() for storage in storages)


def test_tensors_of_any_size_and_type_come_back_to_the_bit(offloader):
    matrix = torch.randn(33, 7)
    tensors = [
        torch.randn(3).bfloat16(),
        matrix,
        matrix.T[2:],
        torch.empty(0),
        torch.randn(SLAB // 4),
        torch.arange(99),
    ]
    expected = [tensor.clone() for tensor in tensors]
    offloader.offload(tensors)
    assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    offloader.reload(tensors[4:])
    offloader.offload(tensors)
    offloader.reload(reversed(tensors))
    assert all(map(torch.equal, tensors, expected))
    assert not offloader.offloaded


def test_what_is_pinned_stays_within_two_slabs_of_what_is_offloaded(offloader):
    """Each tensor is just over a power of two, where rounding it alone would double it."""
    weights, rest = ([torch.randn(size) for size in (9, 33, 513) * copies] for copies in (4, 10))
    total = sum(tensor.nbytes for tensor in weights + rest)
    for _ in range(3):  # A replaced worker is sent the weights without a step between.
        offloader.offload(weights + rest)
        assert total <= pinned(offloader) < total + 2 * SLAB
        offloader.reload(weights)
