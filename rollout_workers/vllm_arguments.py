"""Which of vLLM's engine arguments a config may pass on in `rollout.engine_args`."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

# Each reason has the patterns of the names that it is given for.
REFUSED = {
    "the trainer sets it. Use model.name": "model model_weights hf_config_path tokenizer config_format download_dir",
    "the trainer sets it. Use model.revision": "revision code_revision tokenizer_revision",
    "the trainer sets it. Use model.dtype": "dtype",
    "the trainer sets it. Use model.trust_remote_code": "trust_remote_code",
    "the trainer sets it. Use train.seed": "seed",
    "the trainer sets it. Use rollout.max_concurrent": "max_num_seqs",
    "the trainer sets it from the longest prompt and rollout.max_new_tokens": "max_model_len",
    "the trainer sizes the cache. Use rollout.kv_cache_gib": (
        "gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override block_size"
    ),
    "the trainer places the engines. Use rollout.workers and rollout.tensor_parallel": (
        "*_parallel_size data_parallel_* distributed_executor_backend nnodes node_rank master_* device_ids "
        "enable_elastic_ep"
    ),
    "it would be saved in the run folder. Use `hf auth login`": "hf_token",
    "the engine would compute another model than the learner does": (
        "*quantization* kv_cache_dtype* hf_overrides model_class_overrides disable_sliding_window runner convert "
        "kv_sharing_fast_prefill mm_encoder_only"
    ),
    "samples would not come from the distribution that the learner computes": (
        "generation_config override_generation_config logits_processors speculative_config spec_* watermark_config "
        "structured_outputs_config reasoning_* diffusion_config enable_trace_replay"
    ),
    "the trainer relies on its own value to read the samples and their log-probs": (
        "logprobs_mode max_logprobs skip_tokenizer_init tokens_only return_sampling_mask max_num_queued_*"
    ),
    "the weight sync could no longer vouch for what the engine holds": (
        "load_format weight_transfer_config worker_cls worker_extension_cls enable_sleep_mode sleep_* cpu_offload_* "
        "offload_* kv_transfer_config kv_offloading_* enable_eplb eplb_config enable_ep_weight_filter"
    ),
    "an adapter reaches the engine merged into its weights. Use lora.rank or model.adapter": "*lora*",
}


def refuse_unsafe(names: Collection[str]) -> None:
    """Raises ValueError. It needs no vLLM, so a config is refused at once."""
    for name in names:
        for reason, patterns in REFUSED.items():
            if any(fnmatch(name, pattern) for pattern in patterns.split()):
                raise ValueError(f"rollout.engine_args.{name} is refused, as {reason}")


def refuse_unknown(arguments: Mapping[str, Any]) -> None:
    """Raises ValueError for a name that the installed vLLM lacks, or a value of the wrong type."""
    from vllm.engine.arg_utils import EngineArgs

    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(EngineArgs)}
    for name, value in arguments.items():
        if name not in types:
            nearest = difflib.get_close_matches(name, types, n=1, cutoff=0)[0]
            raise ValueError(f"rollout.engine_args.{name}: vLLM has no such engine argument. The nearest is {nearest}")
        if isinstance(value, dict):  # vLLM builds a config of its own from it
            continue
        try:
            TypeAdapter(types[name] | None, config=ConfigDict(strict=True)).validate_python(value)
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].replace("Input ", "", 1)
            raise ValueError(f"rollout.engine_args.{name}: {wanted}, but is {value!r}") from None
        except (PydanticUserError, TypeError):  # a type that only vLLM can judge, which it does as it starts
            continue
