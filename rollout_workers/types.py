"""What goes into an engine, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

Transport = Literal["object-store", "cuda-ipc", "nccl"]

# The tokens that top-p and top-k keep travel to the learner with each sampled token, so their number is bounded.
MAX_TOP_K = 4096


class Phase(IntEnum):
    """What a shared GPU is used for, in order of how much of it the learner holds."""

    SAMPLE = 0  # the engine's weights and its cache
    SYNC = 1  # the weights of both
    LEARN = 2  # the learner's weights, reference and optimiser


@dataclass(frozen=True)
class Sampling:
    """Everything that decides how a prompt is continued. Nothing is taken from the checkpoint."""

    samples: int
    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop_token_ids: tuple[int, ...] = ()
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()  # a sample ends with the token that completes one of these texts
    returns_kept: bool = False  # whether samples say which tokens `top_k` and `top_p` kept


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    seed: int  # sample i is drawn with seed + i


@dataclass(frozen=True)
class Sample:
    token_ids: tuple[int, ...]  # with the stop token, if there is one
    logprobs: tuple[float, ...]  # the sampler's, at the sampling temperature
    finish_reason: Literal["stop", "length"]
    weights_version: int
    kept: tuple[Sequence[int], ...] = ()  # for each token, those that it was drawn among, with itself first

    @property
    def finished(self) -> bool:
        return self.finish_reason == "stop"


@dataclass(frozen=True)
class EngineSpec:
    """What an engine needs in order to load a model and size its cache."""

    model: str
    dtype: str
    device: str
    max_length: int  # prompt and completion together
    concurrency: int
    kv_cache_gib: float | None = None
    trust_remote_code: bool = False
    cache_limit: int = 4 * 2**30  # on each device, unless `kv_cache_gib` is given
    tensor_parallel: int = 1
    transport: Transport = "object-store"
    shares_gpu: bool = False  # with a learner rank
    needs_tokenizer: bool = False  # for stop strings
    arguments: dict[str, Any] = field(default_factory=dict)  # the user's, for vLLM
