"""What goes into an engine, and what comes out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, SupportsBytes

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Whatever there is of each token is an array, which Ray hands over as a read-only view of its object store.
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Transport = Literal["object-store", "cuda-ipc", "nccl"]
Trained = Literal["none", "projector", "all"]  # of the parts of a model that read images

# The tokens that top-p and top-k keep travel to the learner with each sampled token, so their number is bounded.
MAX_TOP_K = 4096
BANNED_LOGIT = -1e9  # Its probability is exactly 0. Minus infinity would make the entropy and the KL NaN.


class Phase(IntEnum):
    """What a shared GPU is used for, in order of how much of it the learner holds."""

    SAMPLE = 0  # the engine's weights and its cache
    SYNC = 1  # the weights of both
    LEARN = 2  # the learner's weights, reference and optimiser


class Turns(NamedTuple):
    """How far each side gives way on a shared GPU that has no room for both: the phase in which it waits."""

    engine: Phase = Phase.LEARN
    learner: Phase = Phase.SAMPLE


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
    returns_features: bool = False  # whether they bring the features of the request's images

    @property
    def bytes_per_group(self) -> int:
        """At full length. A token has an id and a log-prob, and perhaps a kept set with its size."""
        return self.samples * self.max_new_tokens * 4 * (2 + self.returns_kept * (self.top_k + 1))


@dataclass(frozen=True, eq=False, slots=True)
class Image:
    """An image at its place in a sequence. Two of one size have the same tokens, so `digest` tells them apart."""

    digest: str
    file: SupportsBytes  # in the driver, it is read only when it is sent
    size: tuple[int, int]
    start: int  # the position of its first placeholder
    stop: int  # and that after its last. The tokens that mark its tiles lie in between.
    origin: str = "a prompt"  # for messages
    features: Floats | None = None  # [placeholders, width], if an engine has computed them


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...] | Ints
    seed: int  # sample i is drawn with seed + i
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, eq=False)
class KeptSets:
    """For each sampled token, the tokens that passed top-k and top-p, with the sampled one first."""

    ids: Ints  # one set after another
    sizes: Ints

    @classmethod
    def of(cls, sets: "KeptSets | Sequence[Sequence[int]]") -> "KeptSets":
        if isinstance(sets, KeptSets):
            return sets
        ids = np.array([token for tokens in sets for token in tokens], np.int32)
        return cls(ids, np.array([len(tokens) for tokens in sets], np.int32))

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Ints]:
        return iter(np.split(self.ids, self.sizes.cumsum())[:-1])


@dataclass(init=False, eq=False)
class Sample:
    token_ids: Ints  # with the stop token, if there is one
    logprobs: Floats  # the sampler's, at the sampling temperature
    finish_reason: Literal["stop", "length"]
    weights_version: int  # of its first token
    kept: KeptSets  # empty unless `Sampling.returns_kept`
    # With `EngineSpec.in_flight`: each version of the weights in turn, and the number of tokens that it drew.
    version_spans: tuple[tuple[int, int], ...]
    features: tuple[Floats, ...]  # with `Sampling.returns_features`. A group's samples share the arrays.

    def __init__(
        self,
        token_ids: ArrayLike,
        logprobs: ArrayLike,
        finish_reason: Literal["stop", "length"],
        weights_version: int,
        kept: KeptSets | Sequence[Sequence[int]] = (),
        version_spans: tuple[tuple[int, int], ...] = (),
        features: tuple[Floats, ...] = (),
    ) -> None:
        self.token_ids, self.logprobs = np.asarray(token_ids, np.int32), np.asarray(logprobs, np.float32)
        self.finish_reason, self.weights_version, self.kept = finish_reason, weights_version, KeptSets.of(kept)
        self.version_spans, self.features = version_spans, features

    @property
    def finished(self) -> bool:
        return self.finish_reason == "stop"


class Advanced(NamedTuple):
    """What `Engine.advance` returns."""

    ended: dict[int, list[Sample]]  # the groups, by the numbers of their requests
    unfinished: int  # the samples that the engine still holds


@dataclass(frozen=True)
class VisionSpec:
    """How a run's model is shown images."""

    folder: str  # of the processor
    family: str
    processor_kwargs: dict[str, Any]
    placeholder: int  # the token whose embedding a row of an image's features replaces
    banned: tuple[int, ...]  # it and its like, which are never sampled
    trained: Trained = "none"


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
    turns: Turns | None = None  # on that GPU, unless both fit at once
    chooses_threads: bool = False  # once it has loaded the model with those that it was given
    needs_tokenizer: bool = False  # for stop strings
    arguments: dict[str, Any] = field(default_factory=dict)  # the user's, for vLLM
    float32_head: bool = False  # the head's weights and inputs are in `dtype`, and their product is in float32
    in_flight: bool = False  # whether the requests of `Engine.advance` outlast a sync and a call of `generate`
    vision: VisionSpec | None = None  # None in a run without images

    @property
    def trained_vision(self) -> Trained:
        return self.vision.trained if self.vision else "none"
