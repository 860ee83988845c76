"""What the learner is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from grpo.learner.settings import LearnerSettings, LoraSettings, TrainSettings
from grpo.objective.settings import AlgorithmSettings
from rollout_workers.records import Sample, Transport


@dataclass(frozen=True)
class LearnerSpec:
    model: str
    device: str
    dtype: str
    temperature: float
    max_new_tokens: int
    max_length: int
    algorithm: AlgorithmSettings
    train: TrainSettings
    settings: LearnerSettings
    reference: str | None = None  # if it is not the model itself
    trust_remote_code: bool = False
    lora: LoraSettings = field(default_factory=LoraSettings)
    transport: Transport = "object-store"
    bucket_bytes: int = 2**27
    checkpoint_names: bool = True  # for the engines, and not those of transformers' model in memory
    adapter: str | None = None  # the folder of one to start from


@dataclass(frozen=True)
class Trajectory:
    """A token sequence, and the positions in it that the policy chose. They need not be contiguous."""

    token_ids: tuple[int, ...]
    chosen: tuple[int, ...]  # ascending, and never 0
    sampler_logprobs: tuple[float, ...]  # one for each chosen position
    kept: tuple[Sequence[int], ...] = ()  # under top-k or top-p: what each choice was made among, with itself first

    @classmethod
    def from_sample(cls, prompt_ids: tuple[int, ...], sample: Sample) -> "Trajectory":
        tokens = prompt_ids + sample.token_ids
        return cls(tokens, tuple(range(len(prompt_ids), len(tokens))), sample.logprobs, sample.kept)

    @property
    def inputs(self) -> tuple[int, ...]:
        """What the model must read: the last chosen token predicts nothing."""
        return self.token_ids[: self.chosen[-1]]


@dataclass(frozen=True)
class ScoredGroup:
    trajectories: tuple[Trajectory, ...]
    rewards: tuple[float | None, ...]  # None is unscored: it has no gradient and is in no baseline
