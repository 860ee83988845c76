"""Offloads the learner's tensors to main memory while an engine uses the GPU that they share."""

import time
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from grpo.learner.ranks import local_shard

RELEASE_SECONDS = 20
# torch rounds each pinned allocation up to a power of two, and keeps it for reuse. Slabs of one such size waste nothing
# but the end of the last one, and any of them can be reused for any tensor.
SLAB_BYTES = 2**26


class Offloader:
    """Moves storages and not tensors, so the optimiser and FSDP keep all their references."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.offloaded: dict[UntypedStorage, list[Tensor]] = {}  # each storage's bytes, as slices of slabs

    def offload(self, tensors: Iterable[Tensor]) -> None:
        free = torch.empty(0, dtype=torch.uint8)  # the rest of the latest slab
        for storage in _storages(tensors):
            if storage.nbytes():
                source, slices = _as_bytes(storage), []
                while len(source):
                    if not len(free):
                        free = torch.empty(SLAB_BYTES, dtype=torch.uint8, pin_memory=self.on_gpu)
                    size = min(len(source), len(free))
                    slices.append(free[:size].copy_(source[:size]))
                    source, free = source[size:], free[size:]
                self.offloaded[storage] = slices
                storage.resize_(0)
        if self.on_gpu:
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def reload(self, tensors: Iterable[Tensor]) -> None:
        wanted = {each: list(map(len, self.offloaded[each])) for each in _storages(tensors) if each in self.offloaded}
        needed, deadline = sum(map(sum, wanted.values())), time.monotonic() + RELEASE_SECONDS
        # An engine that was just stopped, so that the learner can save, takes a moment to free its memory.
        while self.on_gpu and torch.cuda.mem_get_info()[0] < needed and time.monotonic() < deadline:
            time.sleep(0.2)
        for storage, sizes in wanted.items():
            storage.resize_(sum(sizes))
            for target, saved in zip(_as_bytes(storage).split(sizes), self.offloaded.pop(storage), strict=True):
                target.copy_(saved)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return list(dict.fromkeys(local_shard(tensor).untyped_storage() for tensor in tensors))
