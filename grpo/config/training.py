"""The `train`, `learner` and `lora` sections of a config."""

import math
from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from grpo.config import Section


class TrainSettings(Section):
    """The length of the run, and the optimiser (AdamW)."""

    steps: int = Field(100, ge=1, description="Rounds of sampling, learning and syncing.")
    passes: float | None = Field(
        None,
        gt=0,
        le=10**6,
        description="In place of `steps`: enough steps to go through the training prompts this many times.",
    )
    prompts_per_step: int = Field(8, ge=1, le=2**17, description="Groups in a step's batch.")
    epochs: int = Field(
        1, ge=1, le=10_000, description="Times that each sampled batch is learned from. For the data, see `passes`."
    )
    minibatches: int = Field(1, ge=1, description="Updates in each epoch. A group is never divided.")
    learning_rate: float = Field(1e-6, ge=0, description="The peak rate.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="How the rate falls after the warm-up. It changes between steps."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the rate rises to its peak.")
    final_rate_fraction: float = Field(0.0, ge=0, le=1, description="What it falls towards, as a share of the peak.")
    max_grad_norm: float | None = Field(1.0, gt=0, description="Clips the gradient's global norm. `null` is off.")
    weight_decay: float = Field(0.0, ge=0, description="Decoupled, on matrices only.")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the first moment.")
    adam_beta2: float = Field(0.999, ge=0, lt=1, description="Decay of the second moment.")
    adam_epsilon: float = Field(1e-8, gt=0, description="Added to the second moment's root.")
    max_skipped_steps: int = Field(
        3, ge=1, description="So many steps in a row with a loss or gradient that is not finite stop the run."
    )
    seed: int = Field(0, ge=0, description="Decides the order of the prompts, and every sample.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.minibatches > self.prompts_per_step:
            raise ValueError(
                f"train.minibatches ({self.minibatches}) is more than train.prompts_per_step "
                f"({self.prompts_per_step}), and each needs a whole group. Lower the one or raise the other"
            )
        if self.passes and "steps" in self.model_fields_set:
            raise ValueError("train.steps and train.passes both give the run's length. Remove one")
        if not self.passes and self.warmup_steps > self.steps:
            raise ValueError(
                f"train.warmup_steps ({self.warmup_steps}) is more than train.steps ({self.steps}), "
                "so the rate would never reach its peak. Lower train.warmup_steps"
            )
        return self

    @model_serializer(mode="wrap")
    def _one_length(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key != "steps" or not self.passes}

    def steps_for(self, prompts: int) -> int:
        """The run's length, given its number of training prompts."""
        if not self.passes:
            return self.steps
        return max(1, math.ceil(round(self.passes * prompts / self.prompts_per_step, 9)))


class LearnerSettings(Section):
    """How the gradient is computed. These change speed and memory, and the result only by rounding."""

    workers: int = Field(
        1,
        ge=1,
        le=4096,
        description="Ranks that [share the model and the batch](scaling.md), each with a GPU if there are any.",
    )
    threads: int | None = Field(
        None, ge=1, le=4096, description="For each rank. By default, an equal share of the cores."
    )
    micro_batch_tokens: int | None = Field(
        None,
        ge=1,
        description="Distinct tokens in one forward pass; a longer sample goes alone. Lower it to save memory. "
        "By default 4096 on a GPU, and on a CPU room for a whole group, from 512 to 1536.",
    )
    logit_chunk_tokens: int = Field(256, ge=1, description="The most positions whose logits are held at once.")
    prefix_tree: bool = Field(True, description="Compute shared prefixes once, where the model allows it.")
    sparse_attention: bool = Field(
        True, description="Skip most of what a prefix tree masks. On a GPU it compiles a kernel at the first step."
    )
    activation_checkpointing: bool | None = Field(
        None,
        description="Compute each layer again in the backward pass, to save memory. By default, on a GPU only.",
    )

    def budget(self, device: str, group_tokens: int) -> int:
        """`group_tokens` is the most that a group can sample. Half as many again are left for its prompt."""
        return self.micro_batch_tokens or (min(max(512, group_tokens * 3 // 2), 1536) if device == "cpu" else 4096)

    def recomputes(self, device: str) -> bool:
        return device != "cpu" if self.activation_checkpointing is None else self.activation_checkpointing


class LoraSettings(Section):
    """Training [a low-rank adapter](scaling.md#lora), and leaving the model's own weights as they are."""

    rank: int | None = Field(None, ge=1, le=2**16, description="`null` trains every weight.")
    alpha: int = Field(32, ge=1, description="The adapter's product is scaled by alpha / rank.")
    targets: list[str] | None = Field(
        None, min_length=1, description="Layers to adapt, such as `q_proj`. By default, every linear one in the blocks."
    )
    modules_to_save: list[str] | None = Field(
        None, min_length=1, description="Modules to train whole and save with the adapter, such as `lm_head` or `norm`."
    )

    def starts_as_its_base(self, saved_adapter: object) -> bool:
        """Whether switching the adapter off gives the starting policy, so that the reference needs no copy."""
        return bool(self.rank) and not self.modules_to_save and not saved_adapter
