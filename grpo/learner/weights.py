"""Operations on all of a sharded model's weights, none of which holds the full model on one rank.

`Weights` gathers them a few layers at a time, for a sync or a checkpoint, and a `Sender` makes those layers a bucket
for the rollout workers. `blend` and `Perturbation` change each rank's shard where it is.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from transformers.core_model_loading import revert_weight_conversion

from grpo.learner.loading import find_blocks
from grpo.learner.lora import adapted_layers, merged_weight
from grpo.learner.ranks import full_tensor, local_shard
from rollout_workers.buckets import Bucket, IpcBucket, RawBucket, gpu_id
from rollout_workers.types import Transport

Name = TypeVar("Name")
NOISE_LENGTH = 65_537  # A tensor's noise repeats after this many numbers. It is prime, so that rows differ.


class Weights:
    """A model's weights under the names of the plain model, with any adapter merged in."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.adapted = {f"{name}.weight": layer for name, layer in adapted_layers(model).items()}
        # Not `named_parameters()`: it leaves out a tied head, and vLLM on a CPU would keep its old copy of it.
        tensors = model.state_dict(keep_vars=True)
        self.tensors = {name.replace(".base_layer.", "."): t for name, t in tensors.items() if ".lora_" not in name}
        owners: dict[Tensor, str] = {}  # Tied tensors have several names, of which the first is their owner.
        self.owner = {name: owners.setdefault(tensor, name) for name, tensor in self.tensors.items()}

    def units(self) -> list[tuple[list[str], int]]:
        """Returns the names of the tensors that are gathered together, and their number of elements.

        A layer is one unit, as transformers and vLLM both fuse some of its tensors. So is each other tensor, together
        with those that are tied to it.
        """
        prefix = f"{find_blocks(self.model)[0]}."
        units: dict[str, list[str]] = {}
        for name, owner in self.owner.items():
            key = owner.removeprefix(prefix).partition(".")[0] if owner.startswith(prefix) else owner
            units.setdefault(key, []).append(name)
        return [(names, sum(self.tensors[n].numel() for n in names if self.owner[n] == n)) for names in units.values()]

    @torch.no_grad()
    def gather(self, names: Sequence[str], dtype: torch.dtype, on_disk_names: bool) -> dict[str, Tensor]:
        """A collective. `on_disk_names` undoes transformers' renaming and fusing, as vLLM and the files need."""
        gathered: dict[str, Tensor] = {}
        for name in names:
            if self.owner[name] in gathered:
                gathered[name] = gathered[self.owner[name]]
            else:
                tensor = merged_weight(self.adapted[name]) if name in self.adapted else self.tensors[name].detach()
                gathered[name] = full_tensor(tensor.to(dtype) if tensor.is_floating_point() else tensor)
        return revert_weight_conversion(self.model, gathered) if on_disk_names else gathered


def in_buckets(units: Iterable[tuple[Sequence[Name], int]], limit: float) -> list[list[Name]]:
    """Joins units, each given with its size, into buckets up to the limit. A larger unit has a bucket to itself."""
    buckets: list[list[Name]] = []
    filled = math.inf
    for names, size in units:
        if not buckets or filled + size > limit:
            buckets.append([])
            filled = 0
        buckets[-1] += names
        filled += size
    return buckets


def blend(reference: Any, policy: Any, mix: float) -> None:
    """Moves the reference the fraction `mix` of the way to the policy. At 1 it becomes an exact copy."""
    for ours, theirs in zip(reference.parameters(), policy.parameters(), strict=True):
        local_shard(ours).lerp_(local_shard(theirs), mix)


class Perturbation:
    """A change to every trained weight, which can be undone exactly. The sync check uses it."""

    def __init__(self, model: Any) -> None:
        self.parameters = [local_shard(parameter) for parameter in model.parameters() if parameter.requires_grad]
        self.originals = [parameter.to("cpu", copy=True) for parameter in self.parameters]

    def apply(self, size: float) -> None:
        """Adds noise to the original weights, of `size` times each tensor's root mean square."""
        self.undo()
        device = self.parameters[0].device
        generator = torch.Generator(device).manual_seed(0)
        for parameter in self.parameters:
            rms = float(parameter.norm()) / max(parameter.numel(), 1) ** 0.5 or 0.02  # a zero bias moves too
            noise = torch.empty(min(parameter.numel(), NOISE_LENGTH), device=device)
            noise.uniform_(-(3**0.5), 3**0.5, generator=generator)
            for part in parameter.view(-1).split(NOISE_LENGTH):
                part.add_(noise[: len(part)], alpha=size * rms)

    def undo(self) -> None:
        for parameter, original in zip(self.parameters, self.originals, strict=True):
            parameter.copy_(original)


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
