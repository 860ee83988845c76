"""Offloads the learner's tensors to main memory while an engine uses the GPU that they share."""

import time
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from grpo.learner.ranks import local_shard

RELEASE_SECONDS = 20


class Offloader:
    """Moves storages and not tensors, so the optimiser and FSDP keep all their references."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.offloaded: dict[UntypedStorage, Tensor] = {}

    def offload(self, tensors: Iterable[Tensor]) -> None:
        for storage in _storages(tensors):
            if storage.nbytes():
                self.offloaded[storage] = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=self.on_gpu)
                self.offloaded[storage].untyped_storage().copy_(storage)
                storage.resize_(0)
        if self.on_gpu:
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def reload(self, tensors: Iterable[Tensor]) -> None:
        wanted = [storage for storage in _storages(tensors) if storage in self.offloaded]
        needed, deadline = sum(len(self.offloaded[storage]) for storage in wanted), time.monotonic() + RELEASE_SECONDS
        # An engine that was just stopped, so that the learner can save, takes a moment to free its memory.
        while self.on_gpu and torch.cuda.mem_get_info()[0] < needed and time.monotonic() < deadline:
            time.sleep(0.2)
        for storage in wanted:
            storage.resize_(len(self.offloaded[storage]))
            storage.copy_(self.offloaded.pop(storage).untyped_storage())


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return list(dict.fromkeys(local_shard(tensor).untyped_storage() for tensor in tensors))
