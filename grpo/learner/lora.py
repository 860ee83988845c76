"""Low-rank adapters (LoRA), through peft. The base weight of an adapted layer is never written to.

The modules in `modules_to_save` are trained in place, where peft would wrap a copy, so that the weight sync and the
output head see plain layers. They are saved under the names that peft uses.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grpo.config.training import LoraSettings
from grpo.learner.compat import set_adapter_enabled
from grpo.learner.loading import find_blocks
from grpo.learner.ranks import full_tensor

ADAPTER_NAME = "default"
SAVED_PREFIX = "base_model.model."


def add_adapter(model: Any, settings: LoraSettings, seed: int, saved: str | None = None) -> None:
    """Adds an adapter in place and freezes the base. The policy starts out equal to the base.

    If `saved` is an adapter's folder, its config replaces `settings`. `checkpoint.load_adapter` loads its weights.
    """
    from peft import LoraConfig, inject_adapter_in_model  # slow, so only a run with an adapter imports it

    if saved:
        config = LoraConfig.from_pretrained(saved)
        config.inference_mode, config.init_lora_weights, config.ensure_weight_tying = False, True, False
    else:
        names = list(layers_to_adapt(model, settings))
        config = LoraConfig(task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha, target_modules=names)
    fully_trained = fully_trained_modules(model, config.modules_to_save if saved else settings.modules_to_save)
    config.modules_to_save = None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft handles GPT-2's transposed weights itself
        inject_adapter_in_model(config, model, ADAPTER_NAME)
    model.peft_config[ADAPTER_NAME].modules_to_save = list(fully_trained) or None
    for module in fully_trained.values():
        module.requires_grad_(True)
    generator = torch.Generator().manual_seed(seed)
    for layer in adapted_layers(model).values():
        # This is peft's initialisation, made the same on every rank and extended to layers that are not loaded yet.
        down, up = layer.lora_A[ADAPTER_NAME], layer.lora_B[ADAPTER_NAME]
        initial = nn.init.kaiming_uniform_(torch.empty(down.weight.shape), a=5**0.5, generator=generator)
        down.weight, up.weight = nn.Parameter(initial), nn.Parameter(torch.zeros(up.weight.shape))
        if type(layer.base_layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_add_before_rounding, layer)
    model.eval()


def _add_before_rounding(layer: Any, inputs: Tensor) -> Tensor:
    """In bfloat16, peft rounds the base's output first, and then a small adapter's is too little to change it.

    `addmm` adds the two in float32, and rounds once.
    """
    if not torch.is_autocast_enabled(inputs.device.type):
        return type(layer).forward(layer, inputs)
    base, rows = layer.base_layer, inputs.flatten(0, -2).bfloat16()
    weight = base.weight if layer.fan_in_fan_out else base.weight.T
    if layer.disable_adapters:
        change = rows.new_zeros(len(rows), weight.shape[1])
    else:
        change = layer.lora_B[ADAPTER_NAME](layer.lora_A[ADAPTER_NAME](rows) * layer.scaling[ADAPTER_NAME])
    outputs = torch.addmm(change, rows, weight).unflatten(0, inputs.shape[:-1])
    return outputs if base.bias is None else outputs + base.bias.bfloat16()


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextlib.contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    layers = adapted_layers(model).values()
    for layer in layers:
        set_adapter_enabled(layer, False)
    try:
        yield
    finally:
        for layer in layers:
            set_adapter_enabled(layer, True)


@torch.no_grad()
def merged_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """In float32. The base is first rounded to `dtype`, as it is in the learner's passes."""
    delta = (
        full_tensor(layer.lora_B[ADAPTER_NAME].weight)
        @ full_tensor(layer.lora_A[ADAPTER_NAME].weight)
        * layer.scaling[ADAPTER_NAME]
    )
    return (delta.T if layer.fan_in_fan_out else delta).add_(full_tensor(layer.base_layer.weight.to(dtype)))


def adapter_weights(model: Any) -> dict[str, Tensor]:
    """Returns the trained tensors, by the names that peft gives them in a file."""
    fully_trained = model.peft_config[ADAPTER_NAME].modules_to_save or []
    return {
        SAVED_PREFIX + name.replace(f".{ADAPTER_NAME}.", "."): parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if ".lora_" in name or _is_within(name, fully_trained)
    }


def layers_to_adapt(model: Any, settings: LoraSettings) -> dict[str, Any]:
    """Returns the target layers, except for those that are fully trained."""
    fully_trained = fully_trained_modules(model, settings.modules_to_save)
    layers = target_layers(model, settings.targets)
    return {name: layer for name, layer in layers.items() if not _is_within(f"{name}.weight", fully_trained)}


def target_layers(model: Any, targets: list[str] | None) -> dict[str, Any]:
    """Returns the linear layers in the blocks that `targets` names. The head is never one: the reference shares it."""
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
    """Returns the modules that `modules_to_save` names, by peft's rule, and any that are tied to one of them."""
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


def is_named(module: str, endings: Iterable[str]) -> bool:
    return any(f".{module}".endswith(f".{ending}") for ending in endings)


def _is_within(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)
