"""Low-rank adapters, through peft. An adapted layer's own weight is never written to: a merged one is a new tensor.

`modules_to_save` are trained in place, where peft would wrap a copy, so the sync and the output head see plain layers.
They are saved as peft saves them.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grpo.config.training import LoraSettings
from grpo.learner.loading import find_blocks
from grpo.learner.ranks import full_tensor

ADAPTER_NAME = "default"
SAVED_PREFIX = "base_model.model."


def target_layers(model: Any, targets: list[str] | None) -> dict[str, Any]:
    """Linear layers inside the blocks. The head is no place for an adapter, as the reference shares it."""
    prefix, blocks = find_blocks(model)
    linear = {
        name: layer for name, layer in blocks.named_modules(prefix=prefix) if isinstance(layer, nn.Linear | Conv1D)
    }
    for target in targets or []:
        if not any(name.endswith(f".{target}") for name in linear):
            kinds = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise ValueError(f"the model's blocks have no linear layer called {target!r}. Choose among: {kinds}")
    endings = tuple(f".{target}" for target in targets) if targets else ""
    return {name: layer for name, layer in linear.items() if name.endswith(endings)}


def fully_trained_modules(model: Any, endings: list[str] | None) -> dict[str, nn.Module]:
    """Those that `modules_to_save` names, by peft's rule, and those that are tied to one of them."""
    modules = {
        name: module
        for name, module in model.named_modules()
        if name and not isinstance(module, nn.ModuleList) and any(True for _ in module.parameters())
    }
    for ending in endings or []:
        if not any(is_named(name, [ending]) for name in modules):
            kinds = sorted({name.rpartition(".")[2] for name in modules if not name[-1].isdigit()})
            raise ValueError(
                f"the model has no module with weights called {ending!r}. Choose among: {', '.join(kinds)}"
            )
    named = [name for name in modules if is_named(name, endings or [])]
    trained = {parameter for name in named for parameter in modules[name].parameters()}
    found = named + [name for name, module in modules.items() if trained & set(module.parameters(recurse=False))]
    return {name: modules[name] for name in sorted(found) if not _is_within(name, found)}


def layers_to_adapt(model: Any, settings: LoraSettings) -> dict[str, Any]:
    """The targets, but for those that are trained whole."""
    full = fully_trained_modules(model, settings.modules_to_save)
    layers = target_layers(model, settings.targets)
    return {name: layer for name, layer in layers.items() if not _is_within(f"{name}.weight", full)}


def is_named(module: str, endings: Iterable[str]) -> bool:
    return any(f".{module}".endswith(f".{ending}") for ending in endings)


def _is_within(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def add_adapter(model: Any, settings: LoraSettings, seed: int, saved: str | None = None) -> None:
    """In place. It freezes the base, and the policy starts out equal to it.

    The adapter in the folder `saved` gives the shape in place of `settings`. `state.load_adapter` gives the weights.
    """
    from peft import LoraConfig, inject_adapter_in_model  # slow, so only a run with an adapter imports it

    if saved:
        config = LoraConfig.from_pretrained(saved)
        config.inference_mode, config.init_lora_weights, config.ensure_weight_tying = False, True, False
    else:
        names = list(layers_to_adapt(model, settings))
        config = LoraConfig(task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha, target_modules=names)
    full = fully_trained_modules(model, config.modules_to_save if saved else settings.modules_to_save)
    config.modules_to_save = None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sees to GPT-2's transposed weights itself
        inject_adapter_in_model(config, model, ADAPTER_NAME)
    model.peft_config[ADAPTER_NAME].modules_to_save = list(full) or None
    for module in full.values():
        module.requires_grad_(True)
    generator = torch.Generator().manual_seed(seed)
    for layer in adapted_layers(model).values():
        # peft's own start, but the same on every rank, and also in layers that have not been read yet.
        down, up = layer.lora_A[ADAPTER_NAME], layer.lora_B[ADAPTER_NAME]
        start = nn.init.kaiming_uniform_(torch.empty(down.weight.shape), a=5**0.5, generator=generator)
        down.weight, up.weight = nn.Parameter(start), nn.Parameter(torch.zeros(up.weight.shape))
    model.eval()


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextlib.contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    # peft's public switch also freezes the adapter, and FSDP decides once, in the first pass, what is trained.
    layers = adapted_layers(model).values()
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


@torch.no_grad()
def merged_weight(layer: Any) -> Tensor:
    change = (
        full_tensor(layer.lora_B[ADAPTER_NAME].weight)
        @ full_tensor(layer.lora_A[ADAPTER_NAME].weight)
        * layer.scaling[ADAPTER_NAME]
    )
    return (change.T if layer.fan_in_fan_out else change).add_(full_tensor(layer.base_layer.weight))


def adapter_weights(model: Any) -> dict[str, Tensor]:
    """By the names that peft gives them in a file."""
    full = model.peft_config[ADAPTER_NAME].modules_to_save or []
    return {
        SAVED_PREFIX + name.replace(f".{ADAPTER_NAME}.", "."): parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if ".lora_" in name or _is_within(name, full)
    }
