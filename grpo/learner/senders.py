"""The learner's end of each weight transport. A sender makes a bucket of tensors, which Ray brings to the workers."""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from rollout_workers.buckets import Bucket, IpcBucket, RawBucket, gpu_id
from rollout_workers.types import Transport


class Sender:
    """Sends through Ray's object store, which is shared memory on one machine and a stream to each other one."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}  # kept alive until the workers have copied them

    def pack(self, tensors: dict[str, Tensor]) -> Bucket:
        # Tied tensors keep both names and travel once.
        raw = {t: t.cpu().contiguous().view(-1).view(torch.uint8).numpy() for t in set(tensors.values())}
        return RawBucket(*_describe(tensors), [raw[tensor] for tensor in tensors.values()])

    def release(self) -> None:
        self.tensors = {}


class IpcSender(Sender):
    """Lets the worker on the same GPU read this rank's copy of the tensors."""

    def pack(self, tensors: dict[str, Tensor]) -> Bucket:
        self.tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        torch.cuda.synchronize()
        handles = [{gpu_id(): reduce_tensor(tensor)[1]} for tensor in self.tensors.values()]
        return IpcBucket(*_describe(tensors), handles)

    def release(self) -> None:
        super().release()
        torch.cuda.ipc_collect()


class NcclSender(Sender):
    """Broadcasts to every GPU of every worker, in a group that vLLM's code makes on both sides."""

    group: Any = None

    def connect(self, host: str, port: int, world_size: int) -> None:
        from vllm.distributed.weight_transfer import nccl_common

        if self.group:
            self.group.destroy()
        self.group = nccl_common.trainer_init({"master_address": host, "master_port": port, "world_size": world_size})

    def pack(self, tensors: dict[str, Tensor]) -> Bucket:
        self.tensors = tensors
        return Bucket(*_describe(tensors))

    def broadcast(self) -> None:
        """Must be called while the workers are receiving the bucket that `pack` returned."""
        for tensor in self.tensors.values():
            self.group.broadcast(tensor.contiguous(), src=0, stream=torch.cuda.current_stream())
        torch.cuda.synchronize()


def _describe(tensors: dict[str, Tensor]) -> tuple[list[str], list[str], list[list[int]]]:
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()]
    return list(tensors), dtypes, [list(tensor.shape) for tensor in tensors.values()]


SENDERS: dict[Transport, type[Sender]] = {"object-store": Sender, "cuda-ipc": IpcSender, "nccl": NcclSender}
