"""`Config`, which joins all sections and checks them against each other."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from grpo.config import Section
from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.config.data import TASKSET_PREFIX, CurriculumSettings, DataSettings, Source
from grpo.config.presets import PRESET_UPDATES, with_defaults
from grpo.config.rollout import ClusterSettings, RecoverySettings, RolloutSettings
from grpo.config.sections import CheckpointSettings, EvalSettings, LoggingSettings, ModelSettings, SyncSettings
from grpo.config.supervised import SupervisedSettings
from grpo.config.teacher import TEACHER_KL, TeacherSettings
from grpo.config.training import LearnerSettings, LoraSettings, TrainSettings
from grpo.errors import InputError
from rewards.controls import LABEL, SHUFFLED, Control, RewardControl
from rewards.environments.settings import EnvironmentSettings
from rewards.marks import Nothing, Training
from rewards.records import ENVIRONMENT
from rewards.settings import RewardSettings, parse_reward

MAX_SAMPLES_PER_STEP = 2**22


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
    def thins(self) -> bool:
        return self.algorithm.thins(with_teacher=bool(self.teacher))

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
