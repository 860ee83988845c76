"""A model's sizes, and whether vLLM can run it, from its config alone."""

from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import torch
from safetensors.torch import load_file

from grpo.config.training import LoraSettings
from grpo.errors import InputError, logger
from grpo.learner.loading import find_blocks, frozen_linear_weights, meta_model
from grpo.learner.lora import fully_trained_modules, layers_to_adapt, target_layers
from grpo.learner.weights import Weights
from grpo.preflight.model_files import ADAPTER_WEIGHTS, ModelFiles
from rollout_workers.types import EngineSpec, Trained
from rollout_workers.vision import is_trained, part_of


@dataclass(frozen=True)
class Shape:
    """Numbers of parameters, except for `layers`, which is the number of layers."""

    total: int  # without an adapter
    trained: int
    linear: int  # those that can be kept in bfloat16 when frozen
    layers: int
    layer: int  # those of the largest layer
    outside: int  # those outside the layers: mostly the embeddings and the head
    largest_unit: int  # the most that a weight sync must send together


@lru_cache(maxsize=3)  # a run's model, reference and teacher
def meta_model_of(files: ModelFiles) -> Any:
    """It is frozen, and shared by all callers, so it must not be changed."""
    return meta_model(files.whole_config, files.trusted).requires_grad_(False)


def measure_shape(files: ModelFiles, lora: LoraSettings, vision: Trained = "none") -> Shape:
    model = meta_model_of(files)
    total, linear = model.num_parameters(), sum(weight.numel() for weight in frozen_linear_weights(model, model))
    layers = [sum(parameter.numel() for parameter in block.parameters()) for block in find_blocks(model)[1]]
    largest_unit = max(size for _, size in Weights(model, vision).units())
    trained = total - sum(p.numel() for n, p in model.named_parameters() if part_of(n) and not is_trained(n, vision))
    if files.adapter:
        trained = sum(tensor.numel() for tensor in load_file(files.adapter / ADAPTER_WEIGHTS).values())
    elif lora.rank:
        trained = _adapter_size(model, lora, lora.rank)
    return Shape(total, trained, linear, len(layers), max(layers, default=0), total - sum(layers), largest_unit)


def check_adapter(files: ModelFiles, lora: LoraSettings) -> None:
    measure_shape(files, lora)  # which refuses an adapter that does not fit the model
    parameters = meta_model_of(files).named_parameters()
    if not files.adapter and any(p.ndim == 3 and ".experts." in name for name, p in parameters):
        logger.warning("the routed experts are stored as stacks of matrices, and get no adapter. They stay frozen.")


def _adapter_size(model: torch.nn.Module, lora: LoraSettings, rank: int) -> int:
    for key, find in (("targets", target_layers), ("modules_to_save", fully_trained_modules)):
        try:
            find(model, getattr(lora, key))
        except ValueError as error:
            raise InputError(f"lora.{key}: {error}.") from error
    if not (layers := layers_to_adapt(model, lora)):
        raise InputError("lora.modules_to_save holds every layer that could be adapted. Name fewer, or remove `lora`.")
    whole = {p for module in fully_trained_modules(model, lora.modules_to_save).values() for p in module.parameters()}
    return rank * sum(sum(layer.weight.shape) for layer in layers.values()) + sum(p.numel() for p in whole)


def check_tensor_parallel(files: ModelFiles, parts: int, engine: str) -> None:
    if parts == 1:
        return
    if engine != "vllm":
        raise InputError("rollout.tensor_parallel needs vLLM, and this run samples with transformers. Set it to 1.")
    heads = files.config.num_attention_heads
    shared = getattr(files.config, "num_key_value_heads", None) or heads
    possible = [n for n in range(1, heads + 1) if heads % n == 0 and (shared % n == 0 or n % shared == 0)]
    if parts not in possible:
        raise InputError(
            f"rollout.tensor_parallel: the attention heads of {files.name} cannot be divided among {parts} devices. "
            f"Choose one of: {', '.join(map(str, possible))}."
        )


def check_vllm_runs(files: ModelFiles, spec: EngineSpec) -> None:
    """Refuses what vLLM would fail at only as it starts, or at its first sample."""
    instead = "or set rollout.engine=transformers"
    if hasattr(files.config, "linear_num_value_heads") and spec.device == "cpu" and spec.dtype != "bfloat16":
        raise InputError(
            f"On a CPU, vLLM runs the gated delta layers of {files.name} in bfloat16 only. Set model.dtype=bfloat16, "
            f"{instead}."
        )
    reads_images = hasattr(files.whole_config, "vision_config") or files.config.model_type.startswith("qwen3_5")
    if reads_images and not find_spec("torchvision"):
        raise InputError(
            f"vLLM needs torchvision for {files.name}, even to read only text. Install it as docs/install.md shows, "
            f"{instead}."
        )
