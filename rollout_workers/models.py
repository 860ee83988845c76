"""How transformers must load a model so that it computes what vLLM does. The learner uses this too."""

import copy
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from rollout_workers.types import Trained
from rollout_workers.vision import is_trained

DEQUANTISED = ("fp8", "mxfp4")  # the methods that transformers can undo as it loads


def auto_class(config: Any) -> Any:
    """The class that loads this config as a language model, or None. Some that also read images have only one."""
    import transformers

    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return None


def quantisation(config: Any) -> str | None:
    found = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    return found.get("quant_method", "an unknown method") if found else None


def dequantised(config: Any) -> dict[str, Any]:
    """Arguments for `from_pretrained`. By itself it makes plain weights only where it lacks the kernels."""
    if quantisation(config) not in DEQUANTISED or not hasattr(config, "quantization_config"):
        return {}
    plain = copy.deepcopy(config)
    plain.quantization_config["dequantize"] = True
    return {"config": plain}


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def text_part(model: Any) -> Any:
    return model.get_decoder() if is_multimodal(model.config) else model


def synced_tensors(model: Any, vision: Trained = "none") -> dict[str, Tensor]:
    """The model's state without the parts that read images or sound, except for those that are trained."""
    parts = text_part(model), model.get_output_embeddings()
    used = {tensor for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    state = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if tensor in used or is_trained(name, vision)}


def needs_long_rope(config: Any, max_length: int) -> bool:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and max_length > rope["original_max_position_embeddings"]


def fix_long_rope(model: Any, max_length: int) -> None:
    """vLLM uses LongRoPE's long factors for every sequence if any may need them. transformers goes by each pass."""
    if needs_long_rope(model.config, max_length):
        for module in text_part(model).modules():
            if "Rotary" in type(module).__name__:
                module.forward = partial(_with_last_position, module, max_length - 1)


def _with_last_position(rotary: Any, last: int, states: Tensor, position_ids: Tensor, **options: Any) -> Any:
    """Shows the rotary embedding one more position, at the end of the context, and drops its result."""
    cos, sin = type(rotary).forward(rotary, states, pad(position_ids, (0, 1), value=last), **options)
    return cos[..., :-1, :], sin[..., :-1, :]
