"""`Config`, which joins all sections and checks them against each other, and the smaller sections."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, SerializeAsAny, ValidationInfo, field_validator, model_validator

from grpo.config import Section
from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.config.data import TASKSET_PREFIX, CurriculumSettings, DataSettings, Source
from grpo.config.presets import PRESET_UPDATES, with_defaults
from grpo.config.rollout import MIN_TEMPERATURE, ClusterSettings, RecoverySettings, RolloutSettings
from grpo.config.supervised import SupervisedSettings
from grpo.config.teacher import TEACHER_KL, TeacherSettings
from grpo.config.training import LearnerSettings, LoraSettings, TrainSettings
from grpo.errors import InputError
from rewards.controls import LABEL, SHUFFLED, Control, RewardControl
from rewards.environments.settings import EnvironmentSettings
from rewards.marks import Experiment, Files, Fixed, Nothing, Rounding, Training
from rewards.records import ENVIRONMENT
from rewards.settings import RewardSettings, parse_reward

MAX_SAMPLES_PER_STEP = 2**22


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


class Config(Section):
    """Everything that decides a run."""

    model: ModelSettings
    data: DataSettings
    rewards: list[Annotated[SerializeAsAny[RewardSettings], BeforeValidator(parse_reward)]] = Field([])
    environment: EnvironmentSettings | None = None
    teacher: TeacherSettings | None = None
    supervised: SupervisedSettings | None = None
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    train: TrainSettings = Field(default_factory=TrainSettings, validate_default=True)
    learner: LearnerSettings = Field(default_factory=LearnerSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    sync: SyncSettings = Field(default_factory=SyncSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    recovery: RecoverySettings = Field(default_factory=RecoverySettings)
    logging: LoggingSettings = Field(default_factory=LoggingSettings)
    control: Training[Control | None] = None
    """Make this a control run, which trains on [a blind reward or the wrong images](ablations.md#controls) and is
    evaluated on the real rewards."""
    max_staleness: Training[int] = Field(0, ge=0)
    """How many steps sampling [works ahead](scaling.md#overlap) of learning, so that the two overlap. With 0, every
    sample is drawn with the latest weights."""
    profile: Nothing[bool] = False
    """Write [a timeline](performance.md#profiling) of what every process of the run does."""
    output_dir: Nothing[str | None] = Field(None, min_length=1)
    """The run folder. It must be new or empty, unless the run is resumed. By default, one is made under `runs/`."""

    @property
    def reward_control(self) -> RewardControl | None:
        return None if self.control == SHUFFLED else self.control

    @property
    def environments(self) -> dict[str, EnvironmentSettings]:
        """The distinct environments that the sources use, each under the dotted key where it is first given."""
        found: dict[str, EnvironmentSettings] = {}
        if self.environment and (self.supervised or any(source.environment is None for _, source in self._sources())):
            found[ENVIRONMENT] = self.environment
        for key, source in self._sources():
            if source.environment and source.environment not in found.values():
                found[f"{key}.{ENVIRONMENT}"] = source.environment
        return found

    @property
    def eval_top_p(self) -> float:
        return self.rollout.top_p if self.eval.top_p is None else self.eval.top_p

    @property
    def eval_top_k(self) -> int:
        if self.eval.top_k is not None:
            return self.eval.top_k
        return self.rollout.effective_top_k if self.eval_top_p < 1 else self.rollout.top_k

    def objective(self) -> str:
        """The objective in words."""
        text = self.algorithm.summary()
        if self.teacher:
            text = self.teacher.summary(self.algorithm, self._has_weighted_reward, self._lacks_peers)
        if self.train.updates > 1:
            return f"{text}, {self.train.updates} updates a batch"
        return text + ". With one update a batch, its surrogate does next to nothing" * self.algorithm.needs_updates

    @property
    def best_metrics(self) -> list[str]:
        """What `checkpoint.keep_best` may be. Without evaluations there is nothing."""
        labels = self._reward_labels()
        metrics = [f"pass@{k}" for k in sorted({1, *self.eval.pass_at, self.eval.samples}) if labels]
        metrics += [f"reward/{label}" for label in ["mean"] * self._has_weighted_reward + labels]
        metrics += [TEACHER_KL] if self.teacher else []
        return metrics if self.data.has_held_out else []

    def with_steps(self, steps: int) -> Self:
        """A copy with the number of steps that `train.passes` comes to."""
        return self.model_copy(update={"train": self.train.model_copy(update={"steps": steps})})

    @property
    def warm_up_steps(self) -> int:
        return self.supervised.steps if self.supervised else 0

    def check_rl(self) -> None:
        if not self.data.train:
            raise InputError("data.train: required for RL, and not given. For the warm-up alone, use `grpo sft`.")

    def for_warm_up(self) -> Self:
        """A copy in which `train` describes the warm-up, and all that only RL has is switched off."""
        assert self.supervised
        return self.model_copy(
            update={
                "train": self.supervised.as_training(self.train),
                "algorithm": AlgorithmSettings(kl=KLSettings(term="none")),
                "model": self.model.model_copy(update={"reference": None}),
                "data": self.data.model_copy(update={"curriculum": CurriculumSettings()}),
                "rollout": self.rollout.model_copy(update={"in_flight": False}),
                "control": None,
                "max_staleness": 0,
            }
        )

    @model_validator(mode="before")
    @classmethod
    def _default_no_prompts(cls, given: Any) -> Any:
        """A warm-up alone needs no `data`."""
        if isinstance(given, dict) and given.get("supervised") is not None:
            return with_defaults({"data": {"train": None}}, given)
        return given

    @model_validator(mode="before")
    @classmethod
    def _default_tasks(cls, given: Any) -> Any:
        """A taskset of verifiers brings its own."""
        match given:
            case {"data": {"train": train}} if train is not None:
                return given
            case {"environment": {"verifiers": str(name)}} if isinstance(data := given.get("data") or {}, dict):
                return {**given, "data": data | {"train": TASKSET_PREFIX + name}}
        return given

    @model_validator(mode="before")
    @classmethod
    def _default_mismatch_correction(cls, given: Any) -> Any:
        """Stale samples are off-policy, so `max_staleness` turns importance weights on by default."""
        if isinstance(given, dict) and given.get("max_staleness"):
            return with_defaults({"algorithm": {"mismatch": {"correction": "truncate"}}}, given)
        return given

    @model_validator(mode="before")
    @classmethod
    def _default_kl_term(cls, given: Any) -> Any:
        """A KL term would hold a student back from its teacher, so it has one only if the config gives a term or a β.

        A teacher without a weight is only measured against, and must leave the objective as it is.
        """
        match given:
            case {"teacher": {"weight": 0}} | {"algorithm": {"kl": {"beta": _}}}:
                return given
            case {"teacher": {}}:
                return with_defaults({"algorithm": {"kl": {"term": "none"}}}, given)
        return given

    @field_validator("train")
    @classmethod
    def _default_minibatches(cls, train: TrainSettings, info: ValidationInfo) -> TrainSettings:
        """Some presets differ from others only once the policy has moved within a batch, so they bring the updates."""
        algorithm = info.data.get("algorithm")
        if not (algorithm and algorithm.needs_updates) or "minibatches" in train.model_fields_set or train.epochs > 1:
            return train
        values: dict[str, Any] = dict(train) | {"minibatches": min(PRESET_UPDATES, train.prompts_per_step)}
        return TrainSettings.model_construct(train.model_fields_set, **values)  # so it is still known to be a default

    @field_validator("rewards")
    @classmethod
    def _usable_rewards(cls, rewards: list[RewardSettings]) -> list[RewardSettings]:
        taken = {"mean", "std"}  # reward/mean and reward/std describe the total reward
        for reward in rewards:
            if reward.title in taken:
                raise ValueError(f"the metric reward/{reward.title} is taken. Give that reward another label")
            taken.add(reward.title)
        return rewards

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.data.train and (self.data.eval_fraction or not self.supervised):
            raise ValueError("data.train: required, and not given")
        self._check_tasksets()
        labels = self._reward_labels()
        if self.eval.pass_reward not in (None, *labels):
            raise ValueError(f"eval.pass_reward must name one of the rewards: {', '.join(labels) or 'there are none'}")
        if (samples := self.train.prompts_per_step * self.rollout.group_size) > MAX_SAMPLES_PER_STEP:
            raise ValueError(
                f"train.prompts_per_step × rollout.group_size is {samples:,} samples a step, over the limit of "
                f"{MAX_SAMPLES_PER_STEP:,}. Lower one"
            )
        if self._lacks_peers and not self.teacher:
            raise ValueError(
                f"rollout.group_size: with 1, the {self.algorithm.baseline} baseline makes every advantage zero. It "
                "must be greater than or equal to 2"
            )
        algorithm, size = self.algorithm, self.rollout.group_size
        if algorithm.baseline == "pass-at-k" and not algorithm.advantage and algorithm.pass_k >= size:
            raise ValueError(
                f"algorithm.pass_k ({algorithm.pass_k}) must be below rollout.group_size ({size}), or every advantage "
                "is zero. Lower the one or raise the other"
            )
        if self.control == SHUFFLED and (self.teacher or (self.supervised and self.supervised.weight)):
            raise ValueError(f"with a teacher or supervised.weight, the control {SHUFFLED} learns to look. Remove one")
        if self.reward_control and LABEL in labels:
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
        if self.rollout.in_flight:
            self._check_in_flight()
        if self.teacher:
            self.teacher.check(algorithm, self._has_weighted_reward, self._lacks_peers, bool(self.reward_control))
        if self.data.curriculum.retire_above is not None and not labels:
            raise ValueError(
                "data.curriculum needs a reward to tell which prompts are solved. Add one, which may have a weight of 0"
            )
        self._check_keep_best()
        self._check_source_rewards()
        return self

    def _sources(self) -> Iterator[tuple[str, Source]]:
        for key in ("train", "eval"):
            for index, source in enumerate(getattr(self.data, key) or []):
                yield f"data.{key}.{index}", source

    @property
    def _has_weighted_reward(self) -> bool:
        return any(part.weight for parts in (self.rewards, self.environments.values()) for part in parts)

    @property
    def _lacks_peers(self) -> bool:
        """Whether the baseline has nothing to compare a sample with, so that rewards give it no advantage."""
        return self.rollout.group_size == 1 and self.algorithm.needs_peers

    def _reward_labels(self) -> list[str]:
        """The parts of the reward. Whether an environment gives its part is known only once it has loaded."""
        labels = [reward.title for reward in self.rewards]
        if not (self.data.train or self.data.eval):  # a warm-up that is not evaluated
            return labels
        if not (labels or self.environments or self.teacher):
            fix = "Only a run with an `environment` or a `teacher` can do without"
            raise ValueError(f"rewards: required, and not given. {fix if self.data.train else 'data.eval needs them'}")
        if not (self._has_weighted_reward or self.teacher):
            raise ValueError("rewards: every weight is 0, so there is nothing to learn. Give one a weight")
        if self.environments and ENVIRONMENT in labels:
            raise ValueError(
                f"with an environment, the metric reward/{ENVIRONMENT} is taken. Give that reward another label"
            )
        return [*labels, ENVIRONMENT] if self.environments else labels

    def _check_tasksets(self) -> None:
        for key, source in self._sources():
            environment, name = source.environment or self.environment, source.path.removeprefix(TASKSET_PREFIX)
            taskset = environment.verifiers if environment else None
            if source.path.startswith(TASKSET_PREFIX) and name != taskset:
                raise ValueError(f"{key}: only its own taskset can play these tasks. Set environment.verifiers={name}")
            for setting in ("system_prompt", "prompt_template", "examples") if taskset else ():
                if getattr(source, setting) or getattr(self.data, setting):
                    raise ValueError(f"data.{setting} has no effect, as the taskset writes its prompts. Remove it")

    def _check_in_flight(self) -> None:
        if not self.max_staleness:
            raise ValueError(
                "rollout.in_flight lets a sample go on across updates, and max_staleness=0 allows none. Set "
                "max_staleness to the most steps that a token may be behind, such as 4"
            )

    def _check_keep_best(self) -> None:
        if self.checkpoint.keep_best and not self.data.has_held_out:
            raise ValueError("checkpoint.keep_best needs evaluations. Set data.eval or data.eval_fraction")
        if self.checkpoint.keep_best not in (None, *self.best_metrics):
            raise ValueError(f"checkpoint.keep_best must be one of: {', '.join(self.best_metrics)}")

    def _check_source_rewards(self) -> None:
        for key, source in self._sources():
            weights = {reward.title: reward.weight for reward in self.rewards}
            chosen = source.rewards or list(weights)
            if environment := source.environment or self.environment:
                weights[ENVIRONMENT], chosen = environment.weight, [*chosen, ENVIRONMENT]
            if not (weights or self.teacher):
                raise ValueError(f"{key} has no environment, and there are no `rewards` to score it. Give it either")
            if unknown := set(chosen) - set(weights):
                raise ValueError(
                    f"{key}.rewards: {min(unknown)!r} is not the label of an entry under `rewards`. "
                    f"There are: {', '.join(weights)}"
                )
            if not (self.teacher or any(weights[label] for label in chosen)):
                raise ValueError(f"{key}.rewards: each has a weight of 0. Add one that counts")
