"""The smaller sections: `model`, `eval`, `sync`, `checkpoint` and `logging`."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from grpo.config import Section
from grpo.config.rollout import MIN_TEMPERATURE
from rewards.marks import Experiment, Files, Fixed, Nothing, Rounding


class ModelSettings(Section):
    """The model that training starts from, and the reference that the KL term compares it with."""

    name: Fixed[Files[str]] = Field(min_length=1)
    """A model's id on the Hugging Face Hub, a folder with safetensors weights, or a checkpoint. If it is a LoRA
    adapter, its base model is loaded with that adapter."""
    revision: Fixed[Files[str | None]] = Field(None, min_length=1)
    """The branch, tag or commit of a model on the hub."""
    adapter: Fixed[Files[str | None]] = Field(None, min_length=1)
    """A LoRA adapter of that model, in PEFT's format, [to go on training](scaling.md#lora)."""
    reference: Fixed[Files[str | None]] = Field(None, min_length=1)
    """The model that the KL term is measured against. It must have the same tokenizer. By default, it is the model
    that training starts from."""
    trust_remote_code: Rounding[bool] = False
    """Allow the Python files that come with the model to run."""
    dtype: Experiment[Literal["auto", "float32", "bfloat16"]] = "auto"
    """The precision of sampling and of the learner's arithmetic. `auto` is bfloat16 on a GPU that supports it, and
    float32 elsewhere. The master weights and the optimiser's state are always float32."""
    float32_head: Experiment[bool] = False
    """Under bfloat16, [compute the logits in float32](scaling.md#a-float32-head), in the learner and in the engines."""
    processor_kwargs: Fixed[dict[str, JsonValue]] = Field({})
    """Settings of the processor that resizes and tiles [images](data.md#images), such as `{max_pixels: 200704}`."""
    train_vision: Fixed[Literal["none", "projector", "all"]] = "none"
    """Which of the parts that read images are trained: none, the projector, or the tower too."""


class EvalSettings(Section):
    """Evaluation on the held-out data, which happens before, during and after training."""

    every: Nothing[int] = Field(25, ge=0)
    """The number of steps between evaluations. With 0, the run evaluates only before and after training."""
    max_prompts: Experiment[int | None] = Field(None, ge=1)
    """Evaluate on only this many prompts. They are the first ones, taken from each source in turn."""
    samples: Experiment[int] = Field(1, ge=1, le=16_384)
    """The number of samples that are drawn for each prompt, which the other pages call n."""
    pass_at: Experiment[list[Annotated[int, Field(ge=1)]]] = Field([])
    """Further values of k for pass@k, the chance that at least one of k samples passes. pass@1 and pass@n are always
    reported."""
    temperature: Experiment[float | None] = Field(None, ge=0, le=2)
    """The sampling temperature. 0 is greedy decoding. The default is `rollout.temperature`."""
    top_p: Experiment[float | None] = Field(None, gt=0, le=1)
    """Sample only among the likeliest tokens that add up to this probability. 1 is off. The default is
    `rollout.top_p`."""
    top_k: Experiment[int | None] = Field(None, ge=0)
    """Sample only among this many of the likeliest tokens. 0 is off. The default is the same as in training."""
    max_new_tokens: Experiment[int | None] = Field(None, ge=1)
    """The most tokens that a completion may have. The default is `rollout.max_new_tokens`."""
    pass_reward: Experiment[str | None] = None
    """The label of the reward that decides whether a sample passes, which may be `environment`. The default is
    [the one that reads the gold](runs.md#what-passes)."""
    pass_threshold: Experiment[float] = 1.0
    """A sample passes if that reward, before it is weighted, is at least this."""
    drift: Experiment[bool] = False
    """In a training run, also measure the policy's entropy, and its exact KL divergence from the reference as that was
    at the start. An ablation turns this on."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if max(self.pass_at, default=1) > self.samples:
            raise ValueError(
                f"eval.pass_at asks for pass@{max(self.pass_at)}, but eval.samples is {self.samples}. "
                "Raise eval.samples to at least k"
            )
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("eval.temperature=0 draws the same sample every time. Set eval.samples=1")
        if self.temperature and self.temperature < MIN_TEMPERATURE:
            raise ValueError(f"eval.temperature must be 0 (greedy) or at least {MIN_TEMPERATURE}")
        return self


class SyncSettings(Section):
    """How the learner's weights reach the rollout workers after each update, and the check that they did."""

    transport: Nothing[Literal["auto", "object-store", "cuda-ipc", "nccl"]] = "auto"
    """How the weights are sent. `auto` is [the fastest that the placement allows](scaling.md#weight-transports)."""
    bucket_mib: Nothing[float] = Field(32.0, gt=0)
    """How many MiB of weights are sent at a time. A layer is never split between two buckets."""
    max_logprob_gap: Nothing[float | None] = Field(None, gt=0)
    """The run stops if `sync/logprob_gap`, the difference between the sampler's log-probabilities and the learner's, is
    above this. The default is 0.001 in float32 and 0.1 in bfloat16."""
    unchecked_tensors: Nothing[list[str]] = Field([])
    """Tensors of the engine that [the self-test](scaling.md#the-self-test) passes over, as they are no weights of
    the model. Give the names from its message, in which `*` may stand for any text."""


class CheckpointSettings(Section):
    """A checkpoint holds all that a [resume](runs.md#resuming) needs. A run that ends or is stopped saves one."""

    every: Nothing[int] = Field(50, ge=0)
    """The number of steps between checkpoints. With 0, none is saved along the way."""
    keep: Nothing[int] = Field(2, ge=1)
    """How many of the latest checkpoints to keep. A resume that does not give it keeps as many as the run did."""
    keep_best: Nothing[str | None] = None
    """Also keep the checkpoint with the highest value of this evaluation metric, such as `pass@1`, or with the lowest
    of `teacher/kl`."""


class LoggingSettings(Section):
    """Which samples are saved, and copies of the metrics in [other tools](runs.md#tensorboard-and-weights--biases)."""

    samples_every: Nothing[int] = Field(1, ge=0)
    """Save the training samples of step 1 and of every step that is a multiple of this. With 0, none are saved."""
    samples_prompts: Nothing[int | None] = Field(None, ge=0)
    """Save the samples of at most this many prompts of a step or an evaluation. The default is all of them."""
    tensorboard: Nothing[bool] = False
    """Write TensorBoard's event files into the run folder."""
    wandb: Nothing[bool] = False
    """Log to Weights & Biases (W&B). The account and the mode are taken from your environment."""
    project: Nothing[str | None] = None
    """The W&B project. The default is the environment variable `WANDB_PROJECT`, or else `grpo`."""
    group: Nothing[str | None] = None
    """The W&B group. An ablation sets it to the name of its folder."""
    name: Nothing[str | None] = None
    """The run's name in W&B. The default is the name of the run folder."""

    def saves_samples(self, step: int) -> bool:
        return self.samples_every > 0 and (step == 1 or step % self.samples_every == 0)
