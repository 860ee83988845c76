"""The learner's part of a checkpoint. It is safetensors and JSON only, so loading it runs no code.

Every file holds full tensors, so any number of ranks can read it, and transformers or peft can load `model/`.

torch.distributed.checkpoint cannot write this format. Its own format has a pickled index. Its safetensors writer saves
each rank's shards, and joins them only by writing everything again from one rank. It also has fixed file names, and
cannot merge or rename tensors as they are gathered. Using its reader would not shorten this module.
"""

import copy
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from grpo.cluster.host import note_progress
from grpo.learner.compat import has_remote_code
from grpo.learner.loading import loaded_tensors, read_in_parts
from grpo.learner.lora import ADAPTER_NAME, adapted_layers, adapter_weights
from grpo.learner.ranks import Ranks, full_tensor, load_shard
from grpo.learner.weights import Weights, in_buckets

FILE_ELEMENTS = 2**29  # 2 GiB in float32, which a rank holds in main memory while it writes
Units = Sequence[tuple[Sequence[str], int]]  # names of tensors that are gathered together, and their total size
OPTIMIZER, REFERENCE, SCALARS, ADAPTER = "optimizer", "reference", "learner.json", "adapter_model"


def save_state(
    folder: Path, model: Any, optimizer: torch.optim.Optimizer, reference: Any, beta: float, ranks: Ranks
) -> None:
    """All ranks call this. `reference` is None unless it has changed since the start of the run."""
    (folder / "model").mkdir(parents=True, exist_ok=True)
    save_weights = _save_adapter if adapted_layers(model) else _save_model
    save_weights(folder / "model", model, ranks)
    moments = {
        f"{name}.{kind}": tensor
        for name, parameter in model.named_parameters()
        for kind, tensor in sorted(optimizer.state.get(parameter, {}).items())  # a resume changes their order
    }
    _write_tensors(folder / OPTIMIZER, moments, ranks)
    if reference is not None:
        _write_tensors(folder / REFERENCE, dict(reference.named_parameters()), ranks)
    if ranks.rank == 0:
        (folder / SCALARS).write_text(json.dumps({"beta": beta}) + "\n")


def load_state(folder: Path, model: Any, optimizer: torch.optim.Optimizer, reference: Any) -> tuple[float, bool]:
    """Returns β, and whether the checkpoint held a reference.

    Weights are copied into the existing tensors, as a tensor's alignment in memory can change a product's last bits.
    """
    if adapted_layers(model):
        load_adapter(folder / "model", model)
    else:
        # The class and the config are those of the running model, never the folder's.
        options = {"config": model.config, "dtype": torch.float32, "use_safetensors": True}
        targets = model.state_dict()
        for part in read_in_parts(partial(type(model).from_pretrained, folder / "model", **options), model):
            for name, tensor in loaded_tensors(part).items():
                note_progress()
                if name in targets:  # a buffer may be one that the model computes for itself
                    load_shard(targets[name], tensor)
    parameters = dict(model.named_parameters())
    for key, saved in _read_tensors(folder / OPTIMIZER):
        note_progress()
        name, _, kind = key.rpartition(".")
        moment = torch.zeros_like(saved, device=model.device) if kind == "step" else torch.zeros_like(parameters[name])
        load_shard(moment, saved)
        optimizer.state[parameters[name]][kind] = moment
    saved_reference = dict(_read_tensors(folder / REFERENCE)) if reference is not None else {}
    if saved_reference:
        _load_all(dict(reference.named_parameters()), saved_reference)
    return json.loads((folder / SCALARS).read_bytes())["beta"], bool(saved_reference)


def load_adapter(folder: Path, model: Any) -> None:
    targets, saved = adapter_weights(model), dict(_read_tensors(folder / ADAPTER))
    covered = {targets[name] for name in saved.keys() & targets.keys()}  # a tied tensor may be saved under one name
    _load_all({name: tensor for name, tensor in targets.items() if name in saved or tensor not in covered}, saved)


def _save_model(folder: Path, model: Any, ranks: Ranks) -> None:
    """Writes what `save_pretrained` would, without ever holding the full model on one rank."""
    weights = Weights(model, whole=True)
    units = [([name for name in names if weights.owner[name] == name], size) for names, size in weights.units()]
    _write_units(folder / "model", units, lambda names: weights.gather(names, torch.float32, on_disk_names=True), ranks)
    if ranks.rank == 0:
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        if has_remote_code(model):
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)


def _save_adapter(folder: Path, model: Any, ranks: Ranks) -> None:
    tensors = {
        name: full_tensor(tensor.detach()).to("cpu", copy=True) for name, tensor in adapter_weights(model).items()
    }
    if ranks.rank == 0:  # peft reads one file only
        save_file(tensors, folder / f"{ADAPTER}.safetensors", metadata={"format": "pt"})
        config = copy.copy(model.peft_config[ADAPTER_NAME])
        config.target_modules = sorted(adapted_layers(model))  # peft's is a set, whose order differs between processes
        config.save_pretrained(folder)


@torch.no_grad()
def _write_tensors(stem: Path, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    units = [([name], tensor.numel()) for name, tensor in tensors.items()]
    _write_units(stem, units, lambda names: {name: full_tensor(tensors[name].detach()) for name in names}, ranks)


def _write_units(stem: Path, units: Units, gather: Callable[[Sequence[str]], dict[str, Tensor]], ranks: Ranks) -> None:
    """Writes `stem`.safetensors, or numbered files and an index in transformers' layout."""
    limit = min(FILE_ELEMENTS, math.ceil(sum(size for _, size in units) / ranks.size))
    files = in_buckets((([names], size) for names, size in units), limit) or [[]]
    suffixes = [f"-{number + 1:05}-of-{len(files):05}" for number in range(len(files))] if len(files) > 1 else [""]
    paths = [stem.with_name(f"{stem.name}{suffix}.safetensors") for suffix in suffixes]
    weight_map, total_size = {}, 0
    # All ranks take part in every gather. Each keeps the tensors of one file, and then they write at the same time.
    for first in range(0, len(files), ranks.size):
        own_file, own_tensors = first + ranks.rank, {}
        for number, file_units in enumerate(files[first : first + ranks.size], first):
            for name, tensor in (item for names in file_units for item in gather(names).items()):
                note_progress()
                weight_map[name] = paths[number].name
                total_size += tensor.nbytes
                if number == own_file:
                    own_tensors[name] = tensor.cpu().contiguous()
        if own_file < len(files):
            save_file(own_tensors, paths[own_file], metadata={"format": "pt"})
    if len(files) > 1 and ranks.rank == 0:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        stem.with_name(f"{stem.name}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _read_tensors(stem: Path) -> Iterator[tuple[str, Tensor]]:
    """The tensors are memory-mapped, so only the rows that are used are read from disk."""
    for path in sorted(stem.parent.glob(f"{stem.name}*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def _load_all(targets: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    if unmatched := targets.keys() ^ saved.keys():
        raise ValueError(f"the checkpoint is of another model: only one of the two has {min(unmatched)}")
    for name, target in targets.items():
        load_shard(target, saved[name])
