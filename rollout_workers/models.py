"""How transformers must load a model so that it computes what vLLM does. The learner uses this too."""

from typing import Any

from torch import Tensor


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


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def text_part(model: Any) -> Any:
    return model.get_decoder() if is_multimodal(model.config) else model


def text_tensors(model: Any) -> dict[str, Tensor]:
    """The model's state without the parts that read images or sound. Those are neither trained nor synced."""
    parts = text_part(model), model.get_output_embeddings()
    used = {tensor for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor in used}


def needs_long_rope(config: Any, max_length: int) -> bool:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and max_length > rope["original_max_position_embeddings"]


def fix_long_rope(model: Any, max_length: int) -> None:
    """vLLM uses LongRoPE's long factors for every sequence if any may need them. transformers goes by each pass."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if needs_long_rope(model.config, max_length):
        for module in model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](module.config, seq_len=max_length)
                module.inv_freq.copy_(frequencies)
                module.rope_type = "default"  # which keeps the frequencies as they are
