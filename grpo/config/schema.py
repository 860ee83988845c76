"""MERGED: A whole config. Each section belongs to the code that it configures; none imports torch.

The `logging` section of a config.
"""

import contextlib
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from grpo.config import Section
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import DataSettings
from grpo.config.rollout import MIN_TEMPERATURE, ClusterSettings, RecoverySettings, RolloutSettings
from grpo.config.training import LearnerSettings, LoraSettings, TrainSettings
from rewards.controls import LABEL, Control
from rewards.settings import RewardSettings, parse_reward


class LoggingSettings(Section):
    """Copies of the metrics in [other tools](runs.md#tensorboard-and-weights--biases). No run stops for one."""

    tensorboard: bool = Field(False, description="Write TensorBoard's event files into the run folder.")
    wandb: bool = Field(False, description="Log to Weights & Biases, with the account and mode of your environment.")
    project: str | None = Field(None, description="W&B's project. By default, `WANDB_PROJECT`, or else `grpo`.")
    group: str | None = Field(None, description="W&B's group. An ablation sets it to its folder's name.")
    name: str | None = Field(None, description="W&B's name for the run. By default, the folder's.")


MAX_SAMPLES_PER_STEP = 2**22


class ModelSettings(Section):
    """The policy to start from, and the reference."""

    name: str = Field(
        min_length=1,
        description="A hub id, a folder with safetensors weights, or a checkpoint. A LoRA adapter stands for its "
        "base with that adapter.",
    )
    revision: str | None = Field(None, min_length=1, description="A hub model's branch, tag or commit.")
    adapter: str | None = Field(
        None, min_length=1, description="A PEFT LoRA adapter of that model, [to go on training](scaling.md#lora)."
    )
    reference: str | None = Field(
        None,
        min_length=1,
        description="What the KL term is measured from, with the same vocabulary. By default, the starting policy.",
    )
    trust_remote_code: bool = Field(False, description="Run the Python files that come with the model.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="For sampling and the learner's arithmetic. `auto` is float32 on a CPU and bfloat16 on a "
        "GPU that has it. Master weights and optimiser state are always float32.",
    )


class EvalSettings(Section):
    """Evaluation on `data.eval`: before training, during it and after it."""

    every: int = Field(25, ge=0, description="Steps between evaluations. 0 is before and after only.")
    max_prompts: int | None = Field(
        None, ge=1, description="Use only the first so many prompts, taken from the sources in turn."
    )
    samples: int = Field(1, ge=1, le=16_384, description="Samples for each prompt (n).")
    pass_at: list[Annotated[int, Field(ge=1)]] = Field(
        [], description="Further k to report pass@k for, besides 1 and n."
    )
    temperature: float | None = Field(None, ge=0, le=2, description="0 is greedy. By default, `rollout.temperature`.")
    top_p: float | None = Field(
        None, gt=0, le=1, description="Nucleus sampling. 1 is off. By default, `rollout.top_p`."
    )
    top_k: int | None = Field(
        None, ge=0, description="Sample among the k likeliest tokens. 0 is off. By default, as in training."
    )
    max_new_tokens: int | None = Field(None, ge=1, description="By default, `rollout.max_new_tokens`.")
    pass_reward: str | None = Field(
        None, description="The label of the reward that decides a pass. By default, a source's first."
    )
    pass_threshold: float = Field(1.0, description="The least that reward gives a pass, before weighting.")
    drift: bool = Field(
        False,
        description="In a training run, also measure the entropy, and the exact KL to the reference as it was at the "
        "start. An ablation turns this on.",
    )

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
    """How the learner's weights reach the rollout workers, and the check that they did."""

    transport: Literal["auto", "object-store", "cuda-ipc", "nccl"] = Field(
        "auto", description="`auto` is [the fastest that the placement allows](scaling.md#weight-transports)."
    )
    bucket_mib: float = Field(128.0, gt=0, description="How much travels at once. A layer is never divided.")
    max_logprob_gap: float | None = Field(
        None,
        gt=0,
        description="A larger `sync/logprob_gap` stops the run. By default, 0.001 in float32 and 0.1 in bfloat16.",
    )


class CheckpointSettings(Section):
    """All that a [resume](resume.md) needs. One is also saved at the end, and when a run is stopped."""

    every: int = Field(50, ge=0, description="Steps between checkpoints. 0 is none along the way.")
    keep: int = Field(2, ge=1, description="How many of the latest to keep.")
    keep_best: str | None = Field(
        None, description="Also keep the step with the highest value of this evaluation metric, such as `pass@1`."
    )


class Config(Section):
    """Everything that decides a run."""

    model: ModelSettings
    data: DataSettings
    rewards: list[Annotated[SerializeAsAny[RewardSettings], BeforeValidator(parse_reward)]] = Field(min_length=1)
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    learner: LearnerSettings = Field(default_factory=LearnerSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    sync: SyncSettings = Field(default_factory=SyncSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    recovery: RecoverySettings = Field(default_factory=RecoverySettings)
    logging: LoggingSettings = Field(default_factory=LoggingSettings)
    control: Control | None = Field(
        None,
        description="Train on [a reward that is blind to the answer](ablations.md#controls), and evaluate on the "
        "real ones.",
    )
    max_staleness: int = Field(
        0,
        ge=0,
        description="Steps that sampling [works ahead](performance.md#overlap) of learning. 0 is strictly on-policy.",
    )
    profile: bool = Field(False, description="Write [a timeline](performance.md#profiling) of every process.")
    output_dir: str | None = Field(
        None,
        min_length=1,
        description="The run folder: new or empty, unless it is resumed. By default, a new one under `runs/`.",
    )

    @property
    def eval_top_p(self) -> float:
        return self.rollout.top_p if self.eval.top_p is None else self.eval.top_p

    @property
    def eval_top_k(self) -> int:
        if self.eval.top_k is not None:
            return self.eval.top_k
        return self.rollout.most_kept if self.eval_top_p < 1 else self.rollout.top_k

    def with_steps(self, steps: int) -> Self:
        """Once `train.passes` has been worked out."""
        return self.model_copy(update={"train": self.train.model_copy(update={"steps": steps})})

    @model_validator(mode="before")
    @classmethod
    def _weigh_stale_samples(cls, given: Any) -> Any:
        with contextlib.suppress(AttributeError, TypeError):  # what is no mapping is refused by its field
            if given.get("max_staleness"):
                algorithm = given.get("algorithm", {})
                mismatch = {"correction": "truncate"} | algorithm.get("mismatch", {})
                return given | {"algorithm": algorithm | {"mismatch": mismatch}}
        return given

    @field_validator("rewards")
    @classmethod
    def _usable_rewards(cls, rewards: list[RewardSettings]) -> list[RewardSettings]:
        taken = {"mean", "std"}  # reward/mean and reward/std are the total's
        for reward in rewards:
            if reward.title in taken:
                raise ValueError(f"the metric reward/{reward.title} is taken. Give that reward another label")
            taken.add(reward.title)
        if not any(reward.weight for reward in rewards):
            raise ValueError("every weight is 0, so there is nothing to learn. Give one a weight")
        return rewards

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        labels = [reward.title for reward in self.rewards]
        if self.eval.pass_reward not in (None, *labels):
            raise ValueError(f"eval.pass_reward must name one of the rewards: {', '.join(labels)}")
        if (samples := self.train.prompts_per_step * self.rollout.group_size) > MAX_SAMPLES_PER_STEP:
            raise ValueError(
                f"train.prompts_per_step × rollout.group_size is {samples:,} samples a step, over the limit of "
                f"{MAX_SAMPLES_PER_STEP:,}. Lower one"
            )
        if self.control and LABEL in labels:
            raise ValueError(f"with `control`, the metric reward/{LABEL} is taken. Give that reward another label")
        if self.rollout.engine_args and self.rollout.engine == "transformers":
            raise ValueError("rollout.engine_args are for vLLM, and rollout.engine is transformers. Remove one")
        for key in ("targets", "modules_to_save"):
            if getattr(self.lora, key) and not (self.lora.rank or self.model.adapter):
                raise ValueError(f"lora.{key} has no effect without lora.rank. Set that too")
        if self.lora.rank and self.algorithm.reference.refresh_every:
            raise ValueError(
                "algorithm.reference.refresh_every cannot move the reference of a run with lora.rank, which is the "
                "frozen base. Remove one of the two"
            )
        self._check_keep_best(labels)
        weights = {reward.title: reward.weight for reward in self.rewards}
        for key in ("train", "eval"):
            for place, source in enumerate(getattr(self.data, key) or []):
                if unknown := set(source.rewards or []) - set(labels):
                    raise ValueError(
                        f"data.{key}.{place}.rewards: {min(unknown)!r} is not the label of an entry under `rewards`. "
                        f"There are: {', '.join(labels)}"
                    )
                if not any(weights[label] for label in source.rewards or labels):
                    raise ValueError(f"data.{key}.{place}.rewards: each has a weight of 0. Add one that counts")
        return self

    def _check_keep_best(self, labels: list[str]) -> None:
        metrics = [f"pass@{k}" for k in sorted({1, *self.eval.pass_at, self.eval.samples})]
        metrics += [f"reward/{label}" for label in ["mean", *labels]]
        if self.checkpoint.keep_best not in (None, *metrics):
            raise ValueError(f"checkpoint.keep_best must be one of: {', '.join(metrics)}")
        if self.checkpoint.keep_best and not (self.data.eval or self.data.eval_fraction):
            raise ValueError("checkpoint.keep_best needs evaluations. Set data.eval or data.eval_fraction")
