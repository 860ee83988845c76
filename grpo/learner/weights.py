"""Operations on all of a sharded model's weights, none of which holds the full model on one rank.

`Weights` gathers them a few layers at a time, for a sync or a checkpoint, and a `Sender` makes those layers a bucket
for the rollout workers. `blend` and `Perturbation` change each rank's shard where it is.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from transformers.core_model_loading import revert_weight_conversion

from grpo.learner.compat import shareable_memory
from grpo.learner.loading import find_blocks
from grpo.learner.lora import adapted_layers, merged_weight
from grpo.learner.precision import needs_float32, round_unbiased
from grpo.learner.ranks import full_tensor, local_shard
from rollout_workers.buckets import Bucket, IpcBucket, RawBucket, gpu_id
from rollout_workers.models import synced_tensors
from rollout_workers.types import Trained, Transport
from rollout_workers.vision import part_of

Name = TypeVar("Name")
# For each dtype, an integer type of its size, and the bit that stands for a sixteenth of a number's power of two.
FLIPPED_BIT = {torch.float32: (torch.int32, 1 << 19), torch.bfloat16: (torch.int16, 1 << 3)}


class Weights:
    """A model's weights under the names of the plain model, with any adapter merged in."""

    def __init__(self, model: Any, vision: Trained = "none", whole: bool = False) -> None:
        """They are those that a sync sends, unless the `whole` model is asked for."""
        self.model = model
        self.adapted = {f"{name}.weight": layer for name, layer in adapted_layers(model).items()}
        # Not `named_parameters()`: it leaves out a tied head, and vLLM on a CPU would keep its old copy of it.
        tensors = model.state_dict(keep_vars=True) if whole else synced_tensors(model, vision)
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
            key = re.sub(r"(\.\d+)\..*", r"\1", key) if part_of(key) else key  # a layer of the tower
            units.setdefault(key, []).append(name)
        return [(names, sum(self.tensors[n].numel() for n in names if self.owner[n] == n)) for names in units.values()]

    @torch.no_grad()
    def gather(self, names: Sequence[str], dtype: torch.dtype, on_disk_names: bool) -> dict[str, Tensor]:
        """A collective. `on_disk_names` undoes transformers' renaming and fusing, as vLLM and the files need."""
        gathered: dict[str, Tensor] = {}
        for name in names:
            owner = self.owner[name]
            gathered[name] = gathered[owner] if owner in gathered else self._gather_one(name, dtype)
        return revert_weight_conversion(self.model, gathered) if on_disk_names else gathered

    def _gather_one(self, name: str, dtype: torch.dtype) -> Tensor:
        """An engine may keep a small tensor in float32, so those are left for it to round."""
        tensor = self.tensors[name].detach()
        if needs_float32(name) or (tensor.ndim < 2 and not name.endswith(".bias")):
            dtype = torch.float32
        if name in self.adapted:  # the learner applies the adapter apart from the base, and so feels all of it
            return round_unbiased(merged_weight(self.adapted[name], dtype), dtype, name)
        return full_tensor(tensor.to(dtype) if tensor.is_floating_point() else tensor)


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
    """A change to every number that a sync sends, frozen or not, that survives rounding and can be undone exactly.

    In a matrix, one bit of each number is flipped, which changes it by 3 to 6% and needs no copy. That would leave a
    zero next to nothing, so vectors and matrices of zeros are copied, and get noise.
    """

    def __init__(self, model: Any, vision: Trained = "none") -> None:
        synced = dict.fromkeys(synced_tensors(model, vision).values())
        tensors = [local_shard(tensor) for tensor in synced if tensor.is_floating_point()]
        # A matrix's first row nearly always shows that it is not zero, which saves reading the whole model.
        self.originals = {t: t.clone() for t in tensors if t.ndim < 2 or not (t[:1].any() or t.any())}
        self.matrices = [t for t in tensors if t not in self.originals]
        self.shift = 0
        self._flip()

    def apply(self, size: float) -> None:
        """The noise is about `size` times each number, or times its tensor's root mean square if that is larger."""
        if not self.originals:  # a model without vectors moves further by a higher bit
            self._flip()
            self.shift = min(int(10 * size), 3)
            self._flip()
        generator = torch.Generator().manual_seed(0)
        for tensor, original in self.originals.items():
            rms = float(original.norm()) / max(original.numel(), 1) ** 0.5 or 0.02
            noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device) - 0.5
            tensor.copy_(original + size * (noise + 0.75 * noise.sign()) * original.abs().clamp(min=rms))

    def undo(self) -> None:
        self._flip()
        for tensor, original in self.originals.items():
            tensor.copy_(original)

    def _flip(self) -> None:
        for matrix in self.matrices:
            integer, bit = FLIPPED_BIT[matrix.dtype]
            matrix.view(integer).bitwise_xor_(bit << self.shift)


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
        # Copies, also as torch adds a record to a tensor each time it is shared, which only the tensor's end frees.
        with shareable_memory():
            copies = {t: t.clone(memory_format=torch.contiguous_format) for t in set(tensors.values())}
        self.tensors = {name: copies[tensor] for name, tensor in tensors.items()}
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
