"""The `train`, `learner` and `lora` sections."""

import math
from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from grpo.config import Section
from rewards.marks import Duration, Experiment, Fixed, Nothing, Rounding, Training


class TrainSettings(Section):
    """The length of the run, and the settings of the optimiser, which is AdamW."""

    steps: Duration[int] = Field(100, ge=1)
    """The length of the run. Each step samples a batch, learns from it and sends the new weights to the samplers."""
    passes: Duration[float | None] = Field(None, gt=0, le=10**6)
    """In place of `steps`: run for as many steps as it takes to go through the training prompts this many times."""
    prompts_per_step: Training[int] = Field(8, ge=1, le=2**17)
    """The number of prompts in a step's batch. Each gives one group of samples."""
    epochs: Training[int] = Field(1, ge=1, le=10_000)
    """How many times the learner goes through each sampled batch. For passes over the data, see `passes`."""
    minibatches: Training[int] = Field(1, ge=1)
    """The number of optimiser updates in each epoch. The batch is split among them in whole groups. The default is
    1, except under [the presets that need several](algorithms.md#presets)."""
    learning_rate: Training[float] = Field(1e-6, ge=0)
    """The learning rate at its peak, which is at the end of the warm-up."""
    schedule: Training[Literal["constant", "linear", "cosine"]] = "constant"
    """How the learning rate falls after the warm-up. It changes between steps, and not within one."""
    warmup_steps: Training[int] = Field(0, ge=0)
    """The number of steps over which the learning rate rises to its peak."""
    final_rate_fraction: Training[float] = Field(0.0, ge=0, le=1)
    """The learning rate that the schedule falls towards, as a fraction of the peak."""
    max_grad_norm: Training[float | None] = Field(1.0, gt=0)
    """The gradient's global norm is clipped to this. `null` turns clipping off."""
    weight_decay: Training[float] = Field(0.0, ge=0)
    """AdamW's decoupled weight decay. It applies to weight matrices only."""
    adam_beta1: Training[float] = Field(0.9, ge=0, lt=1)
    """The decay rate of AdamW's running mean of the gradient."""
    adam_beta2: Training[float] = Field(0.999, ge=0, lt=1)
    """The decay rate of AdamW's running mean of the squared gradient."""
    adam_epsilon: Training[float] = Field(1e-8, gt=0)
    """The small number that AdamW adds to its denominator."""
    max_skipped_steps: Nothing[int] = Field(3, ge=1)
    """The run stops after this many steps in a row whose loss or gradient is infinite or NaN."""
    seed: Experiment[int] = Field(0, ge=0)
    """The random seed. It decides the order of the prompts, and every sample."""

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
    def _steps_or_passes(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A saved config must load again, and one with both keys would be refused."""
        return {key: value for key, value in dump(self).items() if key != "steps" or not self.passes}

    @property
    def updates(self) -> int:
        """The number of optimiser updates on each batch."""
        return self.epochs * self.minibatches

    def steps_for(self, prompts: int) -> int:
        """The run's length, given its number of training prompts."""
        if not self.passes:
            return self.steps
        return max(1, math.ceil(round(self.passes * prompts / self.prompts_per_step, 9)))


class LearnerSettings(Section):
    """How the gradient is computed. These settings change speed and memory, and the result only by rounding."""

    workers: Rounding[int | None] = Field(None, ge=1, le=4096)
    """The number of learner processes, or ranks, that [share the model and the batch](scaling.md). Each has one GPU, if
    there are any. By default there is one on a CPU, and [as many as the GPUs and the batch
    allow](scaling.md#placement)."""
    threads: Rounding[int | None] = Field(None, ge=1, le=4096)
    """The number of CPU threads for each rank. By default, it gets an equal share of the cores."""
    micro_batch_tokens: Rounding[int | None] = Field(None, ge=1)
    """The most tokens in one forward pass, with a shared prefix counted once. A longer sample gets a pass of its own.
    Lower it to save memory. A small model's default is larger: from 4096 to 16384 on a GPU, and from 512 to 1536 on a
    CPU, where a long group also raises it. Episodes of several turns get 8192 or more on a GPU, and 4096 on a CPU."""
    logit_chunk_tokens: Rounding[int] = Field(256, ge=1)
    """The most token positions whose logits are held in memory at once."""
    prefix_tree: Rounding[bool] = True
    """Compute a prefix that several samples share, such as their prompt, only once, if the model allows it."""
    sparse_attention: Rounding[bool] = True
    """With `prefix_tree`, skip most of the attention between tokens of different samples, which is masked out anyway.
    On a GPU, this compiles and tests a kernel at the start."""
    activation_checkpointing: Rounding[bool | None] = None
    """Save memory by computing each layer again in the backward pass. By default, this is done only on a GPU."""
    compile: Rounding[bool] = False
    """Fuse each layer's element-wise operations with `torch.compile`, which needs a C++ compiler. The first steps take
    longer, and on a GPU later ones take less."""

    def recomputes(self, device: str) -> bool:
        return device != "cpu" if self.activation_checkpointing is None else self.activation_checkpointing


class LoraSettings(Section):
    """Training [a low-rank adapter](scaling.md#lora) (LoRA), which leaves the model's own weights as they are."""

    rank: Fixed[int | None] = Field(None, ge=1, le=2**16)
    """The adapter's rank. Giving one turns LoRA on. With `null`, every weight of the model is trained."""
    alpha: Fixed[int] = Field(32, ge=1)
    """The adapter's output is scaled by `alpha` / `rank`."""
    targets: Fixed[list[str] | None] = Field(None, min_length=1)
    """The layers that get an adapter, such as `q_proj`. By default, every linear layer in the model's blocks does.
    Routed experts get none."""
    modules_to_save: Fixed[list[str] | None] = Field(None, min_length=1)
    """Modules that are trained in full and saved with the adapter, such as `lm_head` or `norm`."""

    def starts_as_its_base(self, saved_adapter: object) -> bool:
        """Whether switching the adapter off gives the starting policy, so that the reference needs no copy."""
        return bool(self.rank) and not self.modules_to_save and not saved_adapter
