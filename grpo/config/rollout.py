"""MERGED: The `rollout`, `cluster` and `recovery` sections of a config.

Which of vLLM's engine arguments a config may pass on in `rollout.engine_args`.
"""

import dataclasses
import difflib
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, JsonValue, PydanticUserError, TypeAdapter, ValidationError, field_validator

from grpo.config import Section
from rollout_workers.types import MAX_TOP_K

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


# vLLM silently raises any lower temperature, except 0, to this.
MIN_TEMPERATURE = 0.01
# The top-k that applies when only top-p is set, as the tokens that are kept must be bounded in number.
TOP_K_UNDER_TOP_P = 256


class RolloutSettings(Section):
    """How training samples are drawn."""

    engine: Literal["auto", "vllm", "transformers"] = Field(
        "auto", description="`auto` is vLLM wherever it is installed, and transformers elsewhere."
    )
    workers: int = Field(1, ge=1, le=4096, description="Ray actors, each with an engine of its own.")
    tensor_parallel: int = Field(
        1, ge=1, le=256, description="GPUs of one machine that each vLLM engine is divided among."
    )
    threads: int | None = Field(
        None, ge=1, le=4096, description="For each worker. By default, an equal share of the cores."
    )
    group_size: int = Field(8, ge=2, le=16_384, description="Samples for each prompt (k).")
    max_new_tokens: int = Field(256, ge=1, le=2**24, description="The longest completion, its stop token included.")
    temperature: float = Field(
        1.0, ge=MIN_TEMPERATURE, le=2, description="Used for sampling and for every log-prob in the loss."
    )
    top_p: float = Field(
        1.0,
        gt=0,
        le=1,
        description="[Nucleus sampling](sampling.md#top-p-and-top-k). 1 is off. Without `top_k`, the nucleus is taken "
        f"from the {TOP_K_UNDER_TOP_P} likeliest tokens.",
    )
    top_k: int = Field(0, ge=0, le=MAX_TOP_K, description="Sample among the k likeliest tokens. 0 is off.")
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description='[Texts that end a sample](sampling.md#stop-strings) and stay in it, such as `["</answer>"]`.'
    )
    stop_tokens: list[str] = Field(
        [], description="Tokens that end a sample, besides the model's own end-of-sequence tokens."
    )
    max_concurrent: int = Field(256, ge=1, le=2**20, description="The most samples that one engine draws at once.")
    kv_cache_gib: float | None = Field(
        None,
        gt=0,
        description="vLLM's KV cache on each device. By default, what a step's samples need, up to 4 GiB "
        "on a CPU, or what the weights leave of a GPU.",
    )
    engine_args: dict[str, JsonValue] = Field(
        {}, description="[Further arguments](sampling.md#engine-arguments) for vLLM, such as `max_num_batched_tokens`."
    )

    @field_validator("top_k")
    @classmethod
    def _leaves_a_choice(cls, top_k: int) -> int:
        if top_k == 1:
            raise ValueError(
                "1 makes all of a group's samples the same, so nothing can be learned. Raise it, or set 0 for off"
            )
        return top_k

    @field_validator("engine_args")
    @classmethod
    def _keeps_the_guarantees(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        refuse_unsafe(arguments)
        return arguments

    @property
    def most_kept(self) -> int:
        """The top-k in force. 0 where the whole distribution is sampled."""
        return self.top_k or TOP_K_UNDER_TOP_P * (self.top_p < 1)


class ClusterSettings(Section):
    """Where the learner and the rollout workers run. [scaling.md](scaling.md) has more."""

    address: str | None = Field(
        None,
        description="A Ray cluster to join from one of its nodes: `host:port` or `auto`. By default, the one that "
        "`ray job submit` runs on, or else a private Ray on this machine.",
    )
    share_gpus: bool | None = Field(
        None,
        description="Put a learner rank and a rollout worker on each GPU, where they take turns. By default, only "
        "if there are too few GPUs otherwise.",
    )

    @field_validator("address")
    @classmethod
    def _head_or_auto(cls, address: str | None) -> str | None:
        found = re.fullmatch(r"auto|[\w.-]+:(\d+)", address or "")
        if address is not None and not (found and int(found[1] or 0) < 2**16):
            raise ValueError(
                "must be `auto`, or the head's host:port as `ray start` printed it. From outside the cluster, "
                "use `ray job submit`"
            )
        return address


class RecoverySettings(Section):
    """When a rollout worker or the learner counts as lost."""

    heartbeat_timeout: float = Field(
        60.0, ge=1, description="Seconds without a sign of life. Five times as long while it starts."
    )
    call_timeout: float = Field(
        3600.0, ge=1, description="Seconds for one piece of work: loading, a batch's samples, an update, a save."
    )
    placement_timeout: float = Field(
        60.0, ge=1, description="Seconds to wait for room on a cluster, at the start or for a lost rollout worker."
    )
    max_restarts: int = Field(3, ge=0, description="How often a rollout worker is replaced for one piece of work.")
