"""The `rollout`, `cluster` and `recovery` sections of a config."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from rollout_workers.vllm_arguments import refuse_unsafe

# vLLM silently raises any lower temperature, except 0, to this.
MIN_TEMPERATURE = 0.01
# The tokens that top-p and top-k keep travel to the learner with each sampled token, so their number is bounded.
MAX_TOP_K, TOP_K_UNDER_TOP_P = 4096, 256


class RolloutSettings(BaseModel):
    """How training samples are drawn."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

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


class ClusterSettings(BaseModel):
    """Where the learner and the rollout workers run. [scaling.md](scaling.md) has more."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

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


class RecoverySettings(BaseModel):
    """When a rollout worker or the learner counts as lost."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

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
