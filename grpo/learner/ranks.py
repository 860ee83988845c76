"""The learner's process group, and tensors that are sharded among its ranks by rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class RankSpec:
    rank: int
    size: int
    init_method: str  # where the ranks find each other: file://… or tcp://…
    timeout: float = 600.0  # in seconds, for each collective


class Ranks:
    """Every method is a collective: all ranks call it, in the same order. Without a spec there is one rank."""

    def __init__(self, device: str, spec: RankSpec | None = None) -> None:
        self.device = torch.device(device)
        self.rank, self.size = (spec.rank, spec.size) if spec else (0, 1)
        self.mesh: DeviceMesh | None = None
        if spec:
            if dist.is_initialized():
                dist.destroy_process_group()
            if device == "cuda":
                torch.cuda.set_device(0)  # each rank is shown its own GPU only
            backend, timeout = "nccl" if device == "cuda" else "gloo", timedelta(seconds=spec.timeout)
            dist.init_process_group(backend, spec.init_method, timeout, spec.size, spec.rank)
            self.mesh = init_device_mesh(device, (spec.size,))

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over the ranks, in place."""
        if self.mesh:
            dist.all_reduce(tensor)
        return tensor

    def totals(self, numbers: Sequence[float]) -> list[float]:
        return self.sum(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor, which is a collective. Any other tensor is returned as it is."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def load_shard(target: Tensor, source: Tensor) -> None:
    """Copies this rank's rows of `source` into `target`. If `source` is memory-mapped, no other rows are read."""
    if target.shape != source.shape:
        raise ValueError(f"a saved tensor has the shape {tuple(source.shape)}, and the model's {tuple(target.shape)}")
    if isinstance(target, DTensor):
        rows = math.ceil(len(source) / target.device_mesh.size())
        source = source[target.device_mesh.get_local_rank() * rows :][:rows]
    local_shard(target).copy_(source)
