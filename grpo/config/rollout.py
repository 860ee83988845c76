"""The `rollout`, `cluster` and `recovery` sections, with the checks on the arguments that are passed on to vLLM."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, JsonValue, PydanticUserError, TypeAdapter, ValidationError, field_validator

from grpo.config import Section
from rewards.marks import Experiment, Nothing, Rounding, Training
from rollout_workers.types import MAX_TOP_K

# vLLM silently raises any lower temperature, except 0, to this.
MIN_TEMPERATURE = 0.01
# The top-k that applies when only top-p is set, as the tokens that are kept must be bounded in number.
TOP_K_UNDER_TOP_P = 256
USUAL_CONCURRENCY = 256  # `rollout.max_concurrent` on a CPU, and the least that is derived for a GPU


class RolloutSettings(Section):
    """How the samples for training are drawn."""

    engine: Rounding[Literal["auto", "vllm", "transformers"]] = "auto"
    """The library that draws the samples. `auto` is vLLM if it is installed, and transformers otherwise."""
    workers: Rounding[int | None] = Field(None, ge=1, le=4096)
    """The number of rollout workers. Each is a Ray actor with an engine of its own. By default there is one on a CPU,
    and [as many as the GPUs and the batch allow](scaling.md#placement)."""
    tensor_parallel: Rounding[int] = Field(1, ge=1, le=256)
    """The number of GPUs that each vLLM engine is split across. They must be on one machine."""
    threads: Rounding[int | None] = Field(None, ge=1, le=4096)
    """The number of CPU threads for each rollout worker. By default, it gets an equal share of the cores. On a GPU,
    vLLM then uses those only to load the model."""
    group_size: Training[int] = Field(8, ge=1, le=16_384)
    """The number of samples that are drawn for each prompt, which the other pages call k. A baseline that compares
    a group's samples needs at least 2. A `teacher` needs only 1."""
    max_new_tokens: Training[int] = Field(256, ge=1, le=2**24)
    """The most tokens that a completion may have, including its stop token."""
    temperature: Training[float] = Field(1.0, ge=MIN_TEMPERATURE, le=2)
    """The sampling temperature. Every log-probability in the loss is computed at this temperature too."""
    top_p: Training[float] = Field(1.0, gt=0, le=1)
    """[Nucleus sampling](algorithms.md#top-p-and-top-k): sample only among the likeliest tokens that add up to this
    probability. 1 is off. Without `top_k`, they are taken from the 256 likeliest tokens."""
    top_k: Training[int] = Field(0, ge=0, le=MAX_TOP_K)
    """Sample only among this many of the likeliest tokens. 0 is off."""
    stop: Experiment[list[Annotated[str, Field(min_length=1)]]] = Field([])
    """[Texts that end a sample](algorithms.md#stop-strings), such as `["</answer>"]`. The text stays in the sample."""
    stop_tokens: Experiment[list[str]] = Field([])
    """Tokens that end a sample, besides the model's own end-of-sequence tokens. Write their texts, not their ids."""
    max_concurrent: Rounding[int | None] = Field(None, ge=1, le=2**20)
    """The most samples that one engine draws at the same time. By default it is 256 on a CPU, and on a GPU it
    [follows from the cache and the batch](scaling.md#the-engines-batch)."""
    in_flight: Training[bool] = False
    """With `max_staleness`, [update the weights while samples are in flight](scaling.md#in-flight-updates), so that no
    engine waits for a step's longest sample. Timing then affects the samples, so the run is not repeatable."""
    kv_cache_gib: Rounding[float | None] = Field(None, gt=0)
    """The size of vLLM's KV cache on each device, in GiB. By default it is what a step's samples need, up to 4 GiB on a
    CPU, or up to the memory that the weights leave free on a GPU."""
    engine_args: Rounding[dict[str, JsonValue]] = Field({})
    """[Further arguments](algorithms.md#engine-arguments) for vLLM's engine, such as `max_num_batched_tokens`."""

    @field_validator("top_k")
    @classmethod
    def _not_greedy(cls, top_k: int) -> int:
        if top_k == 1:
            raise ValueError(
                "1 makes all of a group's samples the same, so nothing can be learned. Raise it, or set 0 for off"
            )
        return top_k

    @field_validator("engine_args")
    @classmethod
    def _safe_engine_args(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in arguments:
            for reason, patterns in REFUSED.items():
                if any(fnmatch(name, pattern) for pattern in patterns.split()):
                    raise ValueError(f"rollout.engine_args.{name} is refused, as {reason}")
        return arguments

    @property
    def effective_top_k(self) -> int:
        """The top-k that applies in training. It is 0 if the whole distribution is sampled."""
        return self.top_k or (TOP_K_UNDER_TOP_P if self.top_p < 1 else 0)


class ClusterSettings(Section):
    """Where the learner and the rollout workers run. See [scaling.md](scaling.md)."""

    address: Nothing[str | None] = None
    """A Ray cluster to join from one of its nodes, as `host:port` or `auto`. By default, a run that was started by `ray
    job submit` uses that cluster, and any other starts a private Ray on this machine."""
    share_gpus: Nothing[bool | None] = None
    """Put both a learner rank and a rollout worker on each GPU, where they take turns. By default, this is done if it
    gives sampling and learning [more GPUs](scaling.md#placement) than dividing them would."""
    always_offload: Nothing[bool] = False
    """On a shared GPU, move all of the idle side to main memory. By default, [what is estimated to fit
    stays](scaling.md#sharing-a-gpu)."""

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
    """When a rollout worker or the learner counts as dead or hung, and how often a worker is replaced."""

    heartbeat_timeout: Nothing[float] = Field(60.0, ge=1)
    """How many seconds a process may go without a heartbeat. While it starts, it gets five times as long."""
    call_timeout: Nothing[float] = Field(3600.0, ge=1)
    """How many seconds a process may work without progress, such as a token drawn, a forward pass, or a tensor saved.
    An engine's start counts as one piece of work."""
    placement_timeout: Nothing[float] = Field(60.0, ge=1)
    """How many seconds to wait for free resources on a cluster, at the start or to replace a rollout worker."""
    max_restarts: Nothing[int] = Field(3, ge=0)
    """How many times a rollout worker may be replaced during one task before the run gives up."""


# The engine arguments that a config may not set: each reason, and the patterns of the names that it applies to.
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
