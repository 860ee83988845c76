"""A bucket is a few layers' weights on their way to an engine. It holds the tensors, or says how to get them."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor


@dataclass(frozen=True)
class Bucket:
    """By itself it announces an NCCL broadcast. The fields are named as vLLM's `update_info` names them."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]

    def open(self) -> dict[str, Tensor]:
        """Returns views, which the receiver must copy. vLLM opens the buckets of its own transports itself."""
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
        return {name: rebuild_cuda_tensor(*handle[gpu_id()]) for name, handle in handles}


def gpu_id() -> str:
    return str(torch.cuda.get_device_properties(0).uuid)
