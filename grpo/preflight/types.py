"""The plan of a run, as plan.py makes it and the other modules read it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from grpo.config.schema import Config
from grpo.data.loading import PromptSet
from grpo.episodes.conversation import Conversations
from grpo.learner.models import LearnerSpec
from grpo.preflight.model_files import ModelFiles
from grpo.preflight.placement import Placement
from grpo.preflight.shape import Shape, measure_shape
from grpo.preflight.worked import WorkedExamples
from grpo.rollout.passing import pass_labels
from grpo.sync.pool import PoolSpec
from rewards.user_code import UserCode
from rollout_workers.types import EngineSpec, Phase, Request, Sampling

ENGINE_FREES = {Phase.SYNC: "frees its cache", Phase.LEARN: "is offloaded"}
LEARNER_FREES = {Phase.LEARN: "stays", Phase.SYNC: "keeps only its weights", Phase.SAMPLE: "is offloaded"}


@dataclass(frozen=True)
class Plan:
    config: Config  # with the steps that `train.passes` comes to, and the `lora` of an adapter that is trained further
    model: ModelFiles
    reference: ModelFiles | None  # if it is not the model itself
    teacher: ModelFiles | None
    code: UserCode
    conversations: Conversations
    train: list[PromptSet]
    held_out: list[PromptSet]
    worked: WorkedExamples
    sampling: Sampling
    eval_sampling: Sampling
    placement: Placement
    engine: str
    engine_spec: EngineSpec

    @property
    def models(self) -> list[ModelFiles]:
        return [model for model in (self.model, self.reference, self.teacher) if model]

    @property
    def max_turns(self) -> int:
        return max((each.settings.max_turns for each in self.code.environments), default=1)

    @cached_property
    def shape(self) -> Shape:
        return measure_shape(self.model, self.config.lora, self.engine_spec.trained_vision)

    @property
    def pool_spec(self) -> PoolSpec:
        return PoolSpec(self.engine, self.engine_spec, self.placement.workers, self.placement.worker)

    @property
    def learner_spec(self) -> LearnerSpec:
        config, teacher = self.config, None
        if config.teacher and self.teacher:
            teacher = config.teacher.model_copy(update={"name": str(self.teacher.folder)})
        return LearnerSpec(
            model=self.engine_spec.model,
            device=self.engine_spec.device,
            dtype=self.engine_spec.dtype,
            temperature=self.sampling.temperature,
            max_new_tokens=self.sampling.max_new_tokens,
            max_length=self.engine_spec.max_length,
            algorithm=config.algorithm,
            train=config.train,
            settings=config.learner,
            reference=str(self.reference.folder) if self.reference else None,
            trust_remote_code=config.model.trust_remote_code,
            lora=config.lora,
            transport=self.engine_spec.transport,
            bucket_bytes=int(config.sync.bucket_mib * 2**20),
            on_disk_names=self.engine == "vllm",
            adapter=str(self.model.adapter) if self.model.adapter else None,
            float32_head=self.engine_spec.float32_head,
            teacher=teacher,
            supervised_weight=config.supervised.weight if config.supervised else 0.0,
            vision=self.engine_spec.vision,
        )

    @property
    def image_probe(self) -> Request | None:
        return images.probe() if (images := self.conversations.encoder.images) else None

    @property
    def warm_up_spec(self) -> LearnerSpec:
        config = self.config.for_warm_up()
        return replace(self.learner_spec, algorithm=config.algorithm, train=config.train, reference=None)

    def warmed_up_spec(self, model: Path) -> LearnerSpec:
        """The learner starts from what the warm-up has saved, which makes that its reference too."""
        spec = self.learner_spec
        return replace(spec, adapter=str(model)) if self.config.lora.rank else replace(spec, model=str(model))

    def worked_summary(self) -> list[str]:
        if not (self.worked.tables and (settings := self.config.supervised)):
            return []
        count, uses = len(self.worked.all), []
        if settings.steps:
            passes = f"{settings.steps * settings.batch_size / count:.3g} passes"
            uses += [f"a warm-up of {settings.steps} steps ({passes}) at a rate of {settings.learning_rate:g}"]
        uses += [f"a weight of {settings.weight:g} in each step of RL"] if settings.weight and self.train else []
        return [f"Supervised: {count:,} worked examples in batches of {settings.batch_size}, for {' and '.join(uses)}."]

    def summary(self) -> str:
        counts = {"training": count_prompts(self.train), "held-out": count_prompts(self.held_out)}
        prompts = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "no held-out"
        engine = self.engine if self.placement.workers else "no engine"
        how = f"{engine}, {self.engine_spec.dtype}, {self.engine_spec.device}"
        left_out = sum(prompt_set.left_out for prompt_set in self.train + self.held_out)
        kept = f", after data.keep left out {left_out:,} rows" if left_out else ""
        adapter = f" and the adapter {self.model.adapter}" if self.model.adapter else ""
        teacher = f", against the teacher {self.teacher.name}" if self.teacher else ""
        return f"{self.model.name}{adapter} ({how}) with {prompts} prompts{kept}{teacher}"

    @property
    def pass_rewards(self) -> dict[str, list[str]]:
        """For each evaluation source, the rewards that decide whether a sample passes."""
        layouts = (one.prompts[0].problem.layout for one in self.held_out)
        return {layout.source.title: list(pass_labels(self.config.eval, layout)) for layout in layouts}

    def pass_summary(self) -> list[str]:
        found, threshold = self.pass_rewards, self.config.eval.pass_threshold
        return [
            f"pass@k{f' on {source}' * (len(found) > 1)}: a sample passes if it gets at least {threshold:g} from "
            f"{' and from '.join(labels)}."
            for source, labels in found.items()
            if labels
        ]

    def gpu_summary(self) -> str:
        placement = self.placement
        how = f"{placement.ranks} for the learner and {placement.gpus - placement.ranks} for sampling"
        if turns := self.engine_spec.turns:
            idle = f"the engine {ENGINE_FREES[turns.engine]} and the learner {LEARNER_FREES[turns.learner]}"
            how = f"each for both learning and sampling. While idle, {idle}"
        elif placement.shares_gpus:
            how = "each for both learning and sampling, with nothing offloaded"
        elif not placement.ranks:
            how = "for sampling"
        return f"GPUs: {placement.gpus} of {sum(machine.gpus for machine in placement.machines)}, {how}."


def count_prompts(prompt_sets: list[PromptSet]) -> int:
    return sum(len(prompt_set.prompts) for prompt_set in prompt_sets)
