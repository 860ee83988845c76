"""MERGED: The learner's part of a checkpoint: safetensors and JSON, so that loading it runs no code.

Sharded tensors as safetensors files. Each holds whole tensors, so any number of ranks can read them.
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

from grpo.learner.loading import loaded_tensors, read_in_parts
from grpo.learner.lora import ADAPTER_NAME, adapted_layers, adapter_weights
from grpo.learner.ranks import Ranks, full_tensor, load_shard
from grpo.learner.weights import Weights, in_buckets

FILE_ELEMENTS = 2**29  # 2 GiB in float32, which a rank holds in main memory while it writes
Units = Sequence[tuple[Sequence[str], int]]


def write_units(stem: Path, units: Units, gather: Callable[[Sequence[str]], dict[str, Tensor]], ranks: Ranks) -> None:
    """Writes `stem`.safetensors, or numbered files and an index in transformers' layout. The ranks take turns."""
    limit = min(FILE_ELEMENTS, math.ceil(sum(size for _, size in units) / ranks.size))
    files = in_buckets((([names], size) for names, size in units), limit) or [[]]
    places, total = {}, 0
    for first in range(0, len(files), ranks.size):
        mine, own_name = {}, None
        for number, members in enumerate(files[first : first + ranks.size], first):
            name = f"{stem.name}{f'-{number + 1:05}-of-{len(files):05}' * (len(files) > 1)}.safetensors"
            own_name = name if number - first == ranks.rank else own_name
            for key, tensor in (item for names in members for item in gather(names).items()):
                places[key], total = name, total + tensor.nbytes
                if name == own_name:
                    mine[key] = tensor.cpu().contiguous()
        if own_name:
            save_file(mine, stem.with_name(own_name), metadata={"format": "pt"})
    if len(files) > 1 and ranks.rank == 0:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        stem.with_name(f"{stem.name}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


@torch.no_grad()
def write_tensors(stem: Path, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    units = [([name], tensor.numel()) for name, tensor in tensors.items()]
    write_units(stem, units, lambda names: {name: full_tensor(tensors[name].detach()) for name in names}, ranks)


def read_tensors(stem: Path) -> Iterator[tuple[str, Tensor]]:
    """Mapped into memory, so that only the rows which are used are read."""
    for path in sorted(stem.parent.glob(f"{stem.name}*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


OPTIMIZER, REFERENCE, SCALARS, ADAPTER = "optimizer", "reference", "learner.json", "adapter_model"


def save_state(
    folder: Path, model: Any, optimizer: torch.optim.Optimizer, reference: Any, beta: float, ranks: Ranks
) -> None:
    """`reference` is None unless it differs from the one that the run started with."""
    (folder / "model").mkdir(parents=True, exist_ok=True)
    (_save_adapter if adapted_layers(model) else _save_model)(folder / "model", model, ranks)
    moments = {
        f"{name}.{kind}": tensor
        for name, parameter in model.named_parameters()
        for kind, tensor in sorted(optimizer.state.get(parameter, {}).items())  # as a resume changes their order
    }
    write_tensors(folder / OPTIMIZER, moments, ranks)
    if reference is not None:
        write_tensors(folder / REFERENCE, dict(reference.named_parameters()), ranks)
    if ranks.rank == 0:
        (folder / SCALARS).write_text(json.dumps({"beta": beta}) + "\n")


def _save_model(folder: Path, model: Any, ranks: Ranks) -> None:
    """As `save_pretrained` would, which needs the whole model on one rank."""
    weights = Weights(model)
    units = [([name for name in names if weights.owner[name] == name], size) for names, size in weights.units()]
    write_units(folder / "model", units, lambda names: weights.gather(names, torch.float32, True), ranks)
    if ranks.rank == 0:
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        if model._auto_class is not None:  # it came with code of its own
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


def load_adapter(folder: Path, model: Any) -> None:
    targets, saved = adapter_weights(model), dict(read_tensors(folder / ADAPTER))
    filled = {targets[name] for name in saved.keys() & targets.keys()}  # a tied tensor may be saved under one name
    _fill_all({name: tensor for name, tensor in targets.items() if name in saved or tensor not in filled}, saved)


def load_state(folder: Path, model: Any, optimizer: torch.optim.Optimizer, reference: Any) -> tuple[float, bool]:
    """Returns β, and whether the reference had moved.

    Weights are copied into place, as where a tensor lies in memory can change a product's last bits.
    """
    if adapted_layers(model):
        load_adapter(folder / "model", model)
    else:
        # The class and the config are those of the running model, never the folder's.
        options = {"config": model.config, "dtype": torch.float32, "use_safetensors": True}
        targets = model.state_dict()
        for part in read_in_parts(partial(type(model).from_pretrained, folder / "model", **options), model):
            for name, tensor in loaded_tensors(part).items():
                if name in targets:  # a buffer may be one that the model computes for itself
                    load_shard(targets[name], tensor)
    parameters = dict(model.named_parameters())
    for key, saved in read_tensors(folder / OPTIMIZER):
        name, _, kind = key.rpartition(".")
        moment = torch.zeros_like(saved, device=model.device) if kind == "step" else torch.zeros_like(parameters[name])
        load_shard(moment, saved)
        optimizer.state[parameters[name]][kind] = moment
    moved = dict(read_tensors(folder / REFERENCE)) if reference is not None else {}
    if moved:
        _fill_all(dict(reference.named_parameters()), moved)
    return json.loads((folder / SCALARS).read_bytes())["beta"], bool(moved)


def _fill_all(targets: dict[str, torch.Tensor], saved: dict[str, torch.Tensor]) -> None:
    if odd := targets.keys() ^ saved.keys():
        raise ValueError(f"the checkpoint is of another model: only one of the two has {min(odd)}")
    for name, target in targets.items():
        load_shard(target, saved[name])
