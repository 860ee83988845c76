"""The `supervised` section."""

from typing import Any, Literal

from pydantic import Field, field_serializer, field_validator

from grpo.config import Section
from grpo.config.data import Source, as_written, spell_out_sources
from grpo.config.training import TrainSettings
from rewards.marks import Fixed, Training

# The keys of `train` that hold for the warm-up too.
SHARED_WITH_RL = (
    *("seed", "max_grad_norm", "weight_decay", "max_skipped_steps"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
)


class SupervisedSettings(Section):
    """A [supervised warm-up](supervised.md) on worked examples. Its result is where RL starts, and the reference."""

    data: list[Source] = Field(min_length=1)
    """The worked examples: a [source](data.md#sources), or a list of sources, whose rows are pooled. They hold chats,
    prompts with completions, or the samples of `grpo eval --out`."""
    completion_field: Fixed[str | None] = None
    """The column that holds what the model should write. By default, it is found by its name."""
    steps: Fixed[int] = Field(100, ge=0)
    """The length of the warm-up. Each step is one optimiser update. With 0, there is no warm-up."""
    batch_size: Fixed[int] = Field(16, ge=1, le=2**17)
    """The number of worked examples in a step."""
    learning_rate: Fixed[float] = Field(1e-4, ge=0)
    """The learning rate at the warm-up's first step."""
    schedule: Fixed[Literal["constant", "linear", "cosine"]] = "constant"
    """How that rate falls towards 0."""
    weight: Training[float] = Field(0.0, ge=0)
    """Above 0, each step of RL also learns from `batch_size` worked examples, whose loss is added with this factor."""

    @field_validator("data", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return spell_out_sources(value)

    @field_validator("data")
    @classmethod
    def _only_read(cls, sources: list[Source]) -> list[Source]:
        for key in ("weight", "rewards", "environment"):
            if any(getattr(source, key) is not None for source in sources):
                raise ValueError(f"a source of worked examples has no `{key}`. Remove it")
        return sources

    @field_serializer("data")
    def _as_written(self, sources: list[Source]) -> Any:
        return as_written(sources)

    def as_training(self, train: TrainSettings) -> TrainSettings:
        """The warm-up's length and optimiser, in the form that the learner and the loop take."""
        return TrainSettings(
            steps=max(self.steps, 1),
            prompts_per_step=self.batch_size,
            learning_rate=self.learning_rate,
            schedule=self.schedule,
            **{key: getattr(train, key) for key in SHARED_WITH_RL},
        )
