"""The plan of a run: its config, checked against the model, data, rewards and machines before any weights load."""

import math
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from grpo.cluster.placement import Machine, cluster_machines, this_machine
from grpo.cluster.runtime import cluster_address, joined_cluster
from grpo.config.rollout import refuse_unknown
from grpo.config.schema import Config
from grpo.data.loading import PromptSet, check_rewarded, keep_first, prepare, read_prompt_sets
from grpo.data.prompts import PromptEncoder
from grpo.errors import InputError, logger
from grpo.learner.models import LearnerSpec
from grpo.objective.plugin_check import check_plugins
from grpo.preflight.adapters import settings_of
from grpo.preflight.frozen_models import load_reference, load_teacher
from grpo.preflight.model_files import ModelFiles
from grpo.preflight.placement import Placement, choose_transport, place
from grpo.preflight.shape import Shape, cache_limit, check_tensor_parallel, check_vllm_runs, measure_shape
from grpo.rollout.pool import PoolSpec
from grpo.rollout.sync_check import PROBE_LENGTH
from rewards.scorer import Scorer
from rollout_workers.engine import vllm_device, vllm_installed
from rollout_workers.models import needs_long_rope
from rollout_workers.types import EngineSpec, Sampling

TURN_MARKERS = 64  # the tokens that a chat template may put around a turn and its observation


@dataclass(frozen=True)
class Plan:
    config: Config  # with the steps that `train.passes` comes to, and the `lora` of an adapter that is trained further
    model: ModelFiles
    reference: ModelFiles | None  # if it is not the model itself
    teacher: ModelFiles | None
    scorer: Scorer
    encoder: PromptEncoder
    train: list[PromptSet]
    held_out: list[PromptSet]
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
        return max((each.settings.max_turns for each in self.scorer.environments.values()), default=1)

    @cached_property
    def shape(self) -> Shape:
        return measure_shape(self.model, self.config.lora)

    @property
    def pool_spec(self) -> PoolSpec:
        return PoolSpec(self.engine, self.engine_spec, self.config.rollout.workers, self.placement.worker)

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
        )

    def summary(self) -> str:
        counts = {"training": count_prompts(self.train), "held-out": count_prompts(self.held_out)}
        prompts = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        how = f"{self.engine}, {self.engine_spec.dtype}, {self.engine_spec.device}"
        left_out = sum(prompt_set.left_out for prompt_set in self.train + self.held_out)
        kept = f", after data.keep left out {left_out:,} rows" if left_out else ""
        adapter = f" and the adapter {self.model.adapter}" if self.model.adapter else ""
        teacher = f", against the teacher {self.teacher.name}" if self.teacher else ""
        return f"{self.model.name}{adapter} ({how}) with {prompts} prompts{kept}{teacher}"


def count_prompts(prompt_sets: list[PromptSet]) -> int:
    return sum(len(prompt_set.prompts) for prompt_set in prompt_sets)


def make_plan(
    config: Config,
    scorer: Scorer,
    *,
    training: bool,
    revisions: Mapping[str, str] | None = None,
    hypothetical: Sequence[Machine] = (),
) -> Plan:
    """`revisions` pins hub models, by config key. `grpo check --gpus` plans for `hypothetical` machines."""
    rollout, revisions = config.rollout, revisions or {}
    if training:
        check_plugins(config.algorithm, rollout.group_size)
    placement = place(config, hypothetical or _machines(config), training or bool(config.teacher))
    engine = (
        "vllm"
        if hypothetical and rollout.engine != "transformers"
        else _choose_engine(rollout.engine, placement.device)
    )
    _check_engine_args(config, engine, hypothetical=bool(hypothetical))
    if training and rollout.in_flight and engine != "vllm":
        raise InputError(
            "rollout.in_flight needs vLLM, and this run samples with transformers, which draws one group at a time. "
            "Remove it: max_staleness alone still overlaps sampling with learning."
        )
    if config.learner.compile and not (hypothetical or placement.is_cluster):
        _check_compiler()
    transport = choose_transport(config, placement, engine)
    model, encoder, train, held_out = _load_inputs(config, scorer, training, revisions.get("model.name"))
    if training:
        model.check_trainable(in_vllm=engine == "vllm")
        config = _with_adapter(_resolve_steps(config, count_prompts(train)), model)
    check_tensor_parallel(model, rollout.tensor_parallel, engine)
    sampling, eval_sampling = _samplings(config, model.stop_token_ids(rollout.stop_tokens))
    lengths = [
        _longest_context(prompt_set, how.max_new_tokens, scorer, model)
        for prompt_sets, how in ((train, sampling), (held_out, eval_sampling))
        for prompt_set in prompt_sets
    ]
    per_step = math.ceil(config.train.prompts_per_step / rollout.workers) * rollout.group_size
    default_dtype = "bfloat16" if all(machine.has_bfloat16 for machine in placement.machines) else "float32"
    spec = EngineSpec(
        model=str(model.folder),
        dtype=default_dtype if config.model.dtype == "auto" else config.model.dtype,
        device=placement.device,
        max_length=max(*lengths, min(PROBE_LENGTH, model.context or PROBE_LENGTH)),
        concurrency=min(per_step, rollout.max_concurrent),
        kv_cache_gib=rollout.kv_cache_gib,
        trust_remote_code=config.model.trust_remote_code,
        tensor_parallel=rollout.tensor_parallel,
        transport=transport,
        shares_gpu=placement.shares_gpus,
        needs_tokenizer=bool(rollout.stop),
        arguments=rollout.engine_args,
        chooses_threads=placement.device == "cuda" and not rollout.threads,
        float32_head=config.model.float32_head,
        in_flight=training and rollout.in_flight,
    )
    if engine == "vllm" and not hypothetical:
        check_vllm_runs(model, spec)
    if needs_long_rope(model.whole_config, spec.max_length):
        logger.warning(
            f"a sample may have {spec.max_length:,} tokens, which is more than the model's original context. So every "
            "sample uses the long factors of its rotary embedding, as in vLLM. See docs/models.md."
        )
    if placement.device == "cuda" or config.lora.rank:
        shape = measure_shape(model, config.lora)  # which refuses an adapter that does not fit the model
        if placement.device == "cuda":
            spec = replace(spec, cache_limit=cache_limit(shape, spec, placement.gpu_memory))
    reference = load_reference(config, model, spec.max_length, revisions.get("model.reference")) if training else None
    return Plan(
        config=config,
        model=model,
        reference=reference,
        teacher=load_teacher(config, model, spec.max_length, revisions.get("teacher.name")),
        scorer=scorer,
        encoder=encoder,
        train=train,
        held_out=held_out,
        sampling=sampling,
        eval_sampling=eval_sampling,
        placement=placement,
        engine=engine,
        engine_spec=spec,
    )


def _longest_context(prompt_set: PromptSet, max_new_tokens: int, scorer: Scorer, model: ModelFiles) -> int:
    """An episode has room for one observation before each turn, unless `environment.max_context_tokens` is given."""
    prompt = max(len(prompt.token_ids) for prompt in prompt_set.prompts)
    if not (key := prompt_set.prompts[0].problem.layout.environment):
        return prompt + max_new_tokens
    settings = scorer.environments[key].settings
    if (limit := settings.max_context_tokens) and not prompt < limit <= (model.context or limit):
        raise InputError(
            f"environment.max_context_tokens is {limit:,}. It must be above the longest prompt of "
            f"{prompt_set.source.path}, which has {prompt:,} tokens, and within the model's context."
        )
    limit = limit or prompt + settings.max_turns * (settings.max_observation_tokens + TURN_MARKERS + max_new_tokens)
    return min(limit, model.context or limit)


def _resolve_steps(config: Config, prompts: int) -> Config:
    train, steps = config.train, config.train.steps_for(prompts)
    if train.warmup_steps > steps:
        raise InputError(
            f"train.warmup_steps ({train.warmup_steps}) is more than the {steps} steps that train.passes comes to. "
            "Lower it."
        )
    return config.with_steps(steps) if train.passes else config


def _with_adapter(config: Config, model: ModelFiles) -> Config:
    if not model.adapter:
        return config
    if config.algorithm.reference.refresh_every:
        raise InputError(
            "algorithm.reference.refresh_every cannot move the reference of a run with an adapter. Remove it."
        )
    return config.model_copy(update={"lora": settings_of(model, config.lora)})


def _check_engine_args(config: Config, engine: str, hypothetical: bool) -> None:
    if not config.rollout.engine_args or (hypothetical and not vllm_installed()):
        return
    if engine != "vllm":
        raise InputError("rollout.engine_args are for vLLM, and this run samples with transformers. Remove them.")
    try:
        refuse_unknown(config.rollout.engine_args)
    except ValueError as error:
        raise InputError(f"{error}.") from error


def _check_compiler() -> None:
    name = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")  # as torch chooses it
    if not shutil.which(name):
        raise InputError(f"learner.compile needs a C++ compiler, and {name} was not found. Install it, or set CXX.")


def _machines(config: Config) -> list[Machine]:
    if not cluster_address(config.cluster):
        return [this_machine()]
    with joined_cluster(config.cluster):
        return cluster_machines(config.recovery.placement_timeout)


def _choose_engine(wanted: str, device: str) -> str:
    if wanted == "transformers":
        return wanted
    if not vllm_installed():
        reason = "vLLM is not installed"
    elif vllm_device() != device:
        reason = f"the installed vLLM is built for {vllm_device()} and this run is on {device}"
    else:
        return "vllm"
    fix = "docs/install.md says how to get the right build"
    if wanted == "vllm":
        raise InputError(f"rollout.engine is vllm, but {reason}. {fix}; or set rollout.engine=transformers.")
    logger.warning(f"{reason}, so transformers draws the samples, more slowly. {fix}.")
    return "transformers"


def _samplings(config: Config, stops: tuple[int, ...]) -> tuple[Sampling, Sampling]:
    rollout, held_out = config.rollout, config.eval
    training = Sampling(
        samples=rollout.group_size,
        max_new_tokens=rollout.max_new_tokens,
        temperature=rollout.temperature,
        stop_token_ids=stops,
        top_p=rollout.top_p,
        top_k=rollout.effective_top_k,
        stop=tuple(rollout.stop),
        returns_kept=rollout.effective_top_k > 0,
    )
    return training, Sampling(
        samples=held_out.samples,
        max_new_tokens=held_out.max_new_tokens or rollout.max_new_tokens,
        temperature=rollout.temperature if held_out.temperature is None else held_out.temperature,
        stop_token_ids=stops,
        top_p=config.eval_top_p,
        top_k=config.eval_top_k,
        stop=tuple(rollout.stop),
    )


def _load_inputs(
    config: Config, scorer: Scorer, training: bool, revision: str | None
) -> tuple[ModelFiles, PromptEncoder, list[PromptSet], list[PromptSet]]:
    """The model without its weights, and each source's prompts for training and for evaluation."""
    train, held_out = read_prompt_sets(config.data, scorer, training)
    if not config.teacher:
        check_rewarded(train + held_out)
    held_out = keep_first(held_out, config.eval.max_prompts)
    model = ModelFiles(config.model, "name", revision)
    if config.model.revision and Path(config.model.name).is_absolute():
        raise InputError(f"model.revision is for a hub model, and {config.model.name} is a folder. Remove it.")
    encoder = PromptEncoder(config.data, model.tokenizer)
    if config.model.adapter and model.name != config.model.name:
        logger.warning("model.name is an adapter too. Only its base is used, with model.adapter on it.")
    for prompt_set in train:
        prepare(prompt_set, encoder, scorer, _prompt_limit(config, model, "rollout"))
    for prompt_set in held_out:
        prepare(prompt_set, encoder, scorer, _prompt_limit(config, model, "eval"))
    return model, encoder, train, held_out


def _prompt_limit(config: Config, model: ModelFiles, section: str) -> int | None:
    if model.context is None:
        return config.data.max_prompt_tokens
    new_tokens = getattr(config, section).max_new_tokens or config.rollout.max_new_tokens
    room = model.context - new_tokens
    if room < 1:
        raise InputError(
            f"{section}.max_new_tokens is {new_tokens}, which leaves no room for a prompt in "
            f"the model's context of {model.context} tokens. Lower it."
        )
    return min(room, config.data.max_prompt_tokens or room)
