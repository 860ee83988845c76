"""The ways in which a bucket of weights gets from the learner to an engine.

A `Sender` lives in each learner rank. It makes a `Bucket`, which Ray brings to a worker, and which either holds
the tensors or says how to get them.
"""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rollout_workers.types import Transport


@dataclass(frozen=True)
class Bucket:
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]

    def open(self) -> dict[str, Tensor]:
        """Views, which the receiver must copy. vLLM opens the buckets of its own transports itself."""
        raise NotImplementedError


@dataclass(frozen=True)
class RawBucket(Bucket):
    data: list[np.ndarray]  # bytes, as numpy has no bfloat16. Ray hands numpy arrays over without a copy.

    def open(self) -> dict[str, Tensor]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="The given NumPy array is not writable")
            parts = zip(self.names, self.data, self.dtype_names, self.shapes, strict=True)
            return {n: torch.from_numpy(d).view(getattr(torch, t)).view(s) for n, d, t, s in parts}


@dataclass(frozen=True)
class IpcBucket(Bucket):
    ipc_handles: list[dict[str, tuple[Any, ...]]]  # for each tensor, by the GPU's UUID

    def open(self) -> dict[str, Tensor]:
        handles = zip(self.names, self.ipc_handles, strict=True)
        return {name: rebuild_cuda_tensor(*handle[_gpu_id()]) for name, handle in handles}


def _gpu_id() -> str:
    return str(torch.cuda.get_device_properties(0).uuid)


class Sender:
    """Through Ray's object store: shared memory on one machine, and a stream to each other one."""

    def __init__(self, rank: int, buckets: int, gather: Callable[[int], dict[str, Tensor]]) -> None:
        self.rank, self.buckets, self.gather = rank, buckets, gather
        self.held: dict[str, Tensor] = {}

    def count(self) -> int:
        return self.buckets

    def pack(self, number: int, senders: Collection[int] = (0,)) -> Bucket | None:
        """Every rank must call it, as they gather the bucket together. Only the `senders` make a bucket of it."""
        self.release()
        self.held = self.gather(number)
        if self.rank not in senders:  # GPU memory whose handle is never opened is never freed
            return None
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in self.held.values()]
        return self._bucket(list(self.held), dtypes, [list(tensor.shape) for tensor in self.held.values()])

    def release(self) -> None:
        self.held = {}

    def _bucket(self, *labels: Any) -> Bucket:
        # Tied tensors keep both names and travel once.
        raw = {t: t.cpu().contiguous().view(-1).view(torch.uint8).numpy() for t in set(self.held.values())}
        return RawBucket(*labels, [raw[tensor] for tensor in self.held.values()])  # type: ignore[call-arg]


class IpcSender(Sender):
    """Each rank shows its copy of the bucket to the worker on the same GPU."""

    def release(self) -> None:
        super().release()
        torch.cuda.ipc_collect()

    def _bucket(self, *labels: Any) -> Bucket:
        self.held = {name: tensor.contiguous() for name, tensor in self.held.items()}  # a handle keeps nothing alive
        torch.cuda.synchronize()
        handles = [{_gpu_id(): reduce_tensor(tensor)[1]} for tensor in self.held.values()]
        return IpcBucket(*labels, handles)  # type: ignore[call-arg]


class NcclSender(Sender):
    """Rank 0 broadcasts to every GPU of every worker, in a group that vLLM's code makes on both sides."""

    group: Any = None

    def connect(self, host: str, port: int, world_size: int) -> None:
        if self.rank == 0:
            from vllm.distributed.weight_transfer import nccl_common

            if self.group:
                self.group.destroy()
            self.group = nccl_common.trainer_init(
                {"master_address": host, "master_port": port, "world_size": world_size}
            )

    def broadcast(self) -> None:
        """While the workers are receiving the bucket that `pack` returned."""
        if self.rank == 0:
            for tensor in self.held.values():
                self.group.broadcast(tensor.contiguous(), src=0, stream=torch.cuda.current_stream())
            torch.cuda.synchronize()

    def _bucket(self, *labels: Any) -> Bucket:
        return Bucket(*labels)


SENDERS: dict[Transport, type[Sender]] = {"object-store": Sender, "cuda-ipc": IpcSender, "nccl": NcclSender}
