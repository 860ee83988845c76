"""The learner's part of a checkpoint: safetensors and JSON, so that loading it runs no code."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

OPTIMIZER, REFERENCE, SCALARS = "optimizer.safetensors", "reference.safetensors", "learner.json"


def save_state(folder: Path, model: Any, optimizer: torch.optim.Optimizer, reference: Any, beta: float) -> None:
    """`reference` is None unless it differs from the one that the run started with."""
    model.save_pretrained(folder / "model")
    moments = {
        f"{name}.{kind}": tensor
        for name, parameter in model.named_parameters()
        for kind, tensor in optimizer.state.get(parameter, {}).items()
    }
    save_file(moments, folder / OPTIMIZER)
    if reference is not None:
        save_file(dict(reference.named_parameters()), folder / REFERENCE)
    (folder / SCALARS).write_text(json.dumps({"beta": beta}) + "\n")


@torch.no_grad()
def load_state(folder: Path, model: Any, optimizer: torch.optim.Optimizer, reference: Any) -> tuple[float, bool]:
    """Returns β, and whether the reference had moved.

    Weights are copied into place, as where a tensor lies in memory can change a product's last bits.
    """
    # Through transformers, which may lay a model out differently in memory and on disk. The class and the config
    # are those of the running model, never the folder's.
    saved = type(model).from_pretrained(
        folder / "model", config=model.config, dtype=torch.float32, use_safetensors=True
    )
    model.load_state_dict(saved.state_dict())
    del saved
    parameters = dict(model.named_parameters())
    with safe_open(folder / OPTIMIZER, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            name, _, kind = key.rpartition(".")
            optimizer.state[parameters[name]][kind] = file.get_tensor(key).to(model.device, copy=True)
    if moved := reference is not None and (folder / REFERENCE).exists():
        with safe_open(folder / REFERENCE, "pt") as file:
            for name, parameter in reference.named_parameters():
                parameter.copy_(file.get_tensor(name))
    return json.loads((folder / SCALARS).read_bytes())["beta"], moved
