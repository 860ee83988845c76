"""Plans a run: its config is checked against the model, data, rewards and machines before any weights load."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from grpo.cluster.placement import Machine
from grpo.config.schema import Config
from grpo.data.image_tokens import ImageTokens
from grpo.data.loading import PromptSet, check_rewarded, keep_first, prepare, read_prompt_sets, without_evaluated
from grpo.data.problems import Problem
from grpo.data.prompts import PromptEncoder
from grpo.data.worked import Worked, read_worked
from grpo.episodes.conversation import Conversations
from grpo.errors import InputError, logger
from grpo.objective.plugin_check import check_plugins
from grpo.preflight.adapters import settings_of
from grpo.preflight.fitting import fitted
from grpo.preflight.frozen_models import check_context, load_reference, load_teacher, stop_tokens
from grpo.preflight.machines import choose_engine, find_machines
from grpo.preflight.model_files import ModelFiles
from grpo.preflight.placement import learner_alone, placements, with_transports
from grpo.preflight.shape import check_adapter, check_tensor_parallel, check_vllm_runs
from grpo.preflight.types import Plan, count_prompts
from grpo.preflight.vision import (
    check_sees_alike,
    find_image_tokens,
    refuse_agents,
    shuffle_images,
    with_vision_in_adapter,
)
from grpo.preflight.worked import WorkedExamples, load_worked
from grpo.rollout.passing import pass_labels
from grpo.sync.check import PROBE_LENGTH
from rewards.controls import SHUFFLED
from rewards.user_code import UserCode
from rollout_workers.models import needs_long_rope
from rollout_workers.types import EngineSpec, Sampling

TURN_MARKERS = 64  # the tokens that a chat template may put around a turn and its observation
OBSERVED_IMAGE = (1024, 1024)  # the size of the one image for which an observation has room


def make_plan(
    config: Config,
    code: UserCode,
    *,
    training: bool,
    only_warm_up: bool = False,
    revisions: Mapping[str, str] | None = None,
    hypothetical: Sequence[Machine] = (),
    side_by_side: int = 0,
) -> Plan:
    """`revisions` pins hub models, by config key. `grpo check --gpus` plans for `hypothetical` machines.

    An ablation divides the GPUs among the runs that it wants `side_by_side`. Any other run takes those that are free.
    `training` is RL, with any warm-up before it.
    """
    config, learns = config.for_warm_up() if only_warm_up else config, training or only_warm_up
    rollout, revisions = config.rollout, revisions or {}
    if training:
        check_plugins(config.algorithm, rollout.group_size)
    machines, free = (hypothetical, 0) if hypothetical else find_machines(config)
    gpus = max(1, sum(machine.gpus for machine in machines) // side_by_side) if side_by_side else free
    if only_warm_up and not config.data.has_held_out:
        config, (first, *others) = config.model_copy(update={"teacher": None}), [learner_alone(config, machines, gpus)]
    else:
        first, *others = placements(config, machines, learns or bool(config.teacher), gpus)
    engine = choose_engine(config, first, training, bool(hypothetical))
    possible = with_transports(config, [first, *others], engine) if first.workers else []
    examples: list[list[Worked]] = []
    if learns and config.supervised and (config.supervised.steps or config.supervised.weight):
        examples = list(read_worked(config.supervised, config.data, code))
    pinned = revisions.get("model.name")
    model, encoder, train, held_out, evaluated = load_inputs(config, code, training, pinned, examples)
    conversations, images = Conversations(encoder), encoder.images
    vision = images.spec if images else None
    if config.control == SHUFFLED:
        shuffle_images(train, encoder, config.train.seed, model.context and model.context - rollout.max_new_tokens)
    for prompt in (each.prompts[0] for each in train + held_out if each.prompts[0].problem.layout.environment):
        conversations.dialect(prompt.problem)
    if learns:
        model.check_trainable(in_vllm=engine == "vllm")
        config = _with_adapter(_resolve_steps(config, count_prompts(train)), model)
        config = with_vision_in_adapter(config, model, vision)
    check_tensor_parallel(model, rollout.tensor_parallel, engine)
    reference = load_reference(config, model, revisions.get("model.reference")) if training else None
    teacher = load_teacher(config, model, revisions.get("teacher.name"))
    sampling, eval_sampling = _samplings(config, stop_tokens(config, model, reference, teacher))
    if vision and vision.trained == "none" and first.device == "cpu":  # a GPU computes them faster than they travel
        sampling = replace(sampling, returns_features=True)
        eval_sampling = replace(eval_sampling, returns_features=learns and config.eval.drift)
    worked, probe = WorkedExamples(), PROBE_LENGTH + (len(images.probe().prompt_ids) if images else 0)
    if examples:
        trained, stops = [one.problems for one in train], sampling.stop_token_ids
        worked = load_worked(config, examples, code, conversations, trained, evaluated, stops, model.context)
    lengths = [
        _longest_context(prompt_set, how.max_new_tokens, model, images)
        for prompt_sets, how in ((train, sampling), (held_out, eval_sampling))
        for prompt_set in prompt_sets
    ]
    default_dtype = "bfloat16" if all(machine.has_bfloat16 for machine in machines) else "float32"
    has_agent = any(each.is_agent for each in config.environments.values())
    spec = EngineSpec(
        model=str(model.folder),
        dtype=default_dtype if config.model.dtype == "auto" else config.model.dtype,
        device=first.device,
        max_length=max(*lengths, worked.longest, min(probe, model.context or probe)),
        concurrency=1,  # `fitted` sets what depends on the placement
        kv_cache_gib=rollout.kv_cache_gib,
        trust_remote_code=config.model.trust_remote_code,
        tensor_parallel=rollout.tensor_parallel,
        needs_tokenizer=bool(rollout.stop) or has_agent,
        arguments=rollout.engine_args,
        chooses_threads=first.device == "cuda" and not rollout.threads,
        float32_head=config.model.float32_head,
        in_flight=training and rollout.in_flight,
        vision=vision,
    )
    if engine == "vllm" and not hypothetical:
        check_vllm_runs(model, spec)
    if needs_long_rope(model.whole_config, spec.max_length):
        logger.warning(
            f"a sample may have {spec.max_length:,} tokens, which is more than the model's original context. So every "
            "sample uses the long factors of its rotary embedding, as in vLLM. See docs/scaling.md."
        )
    if config.lora.rank:
        check_adapter(model, config.lora)
    for other in filter(None, [reference, teacher]):
        check_context(other, spec.max_length)
        if vision:
            check_sees_alike(other, model, vision)
    plan = Plan(
        config=config,
        model=model,
        reference=reference,
        teacher=teacher,
        code=code,
        conversations=conversations,
        train=train,
        held_out=held_out,
        worked=worked,
        sampling=sampling,
        eval_sampling=eval_sampling,
        placement=first,
        engine=engine,
        engine_spec=spec,
    )
    _note_undecided(plan)
    return fitted(plan, possible) if possible else plan


def _note_undecided(plan: Plan) -> None:
    config, has_curriculum = plan.config, plan.config.data.curriculum.retire_above is not None
    for one in plan.held_out + plan.train * has_curriculum:
        layout = one.prompts[0].problem.layout
        if layout.rewards and len(labels := pass_labels(config.eval, layout)) != 1:
            effect = f"A sample passes only if it satisfies {' and '.join(labels)}"
            if not labels:
                effect = "So pass@k is left out, no prompt is retired, and checkpoint.keep_best goes by reward/mean"
            logger.warning(
                f"on {one.source.title}, no single reward is known to say whether a sample is right. {effect}. "
                f"Set eval.pass_reward to one of: {', '.join(layout.rewards)}."
            )


def _longest_context(prompt_set: PromptSet, max_new_tokens: int, model: ModelFiles, images: ImageTokens | None) -> int:
    """An episode has room for one observation before each turn, unless `environment.max_context_tokens` is given."""
    prompt = max(len(prompt.token_ids) for prompt in prompt_set.prompts + prompt_set.shuffled)
    if not (environment := prompt_set.prompts[0].problem.layout.environment):
        return prompt + max_new_tokens
    settings = environment.settings
    if (limit := settings.max_context_tokens) and not prompt < limit <= (model.context or limit):
        raise InputError(
            f"environment.max_context_tokens is {limit:,}. It must be above the longest prompt of "
            f"{prompt_set.source.path}, which has {prompt:,} tokens, and within the model's context."
        )
    observation = settings.max_observation_tokens + (images.count(OBSERVED_IMAGE) if images else 0)
    limit = limit or prompt + settings.max_turns * (observation + TURN_MARKERS + max_new_tokens)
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


def load_inputs(
    config: Config, code: UserCode, training: bool, revision: str | None, worked: Sequence[list[Worked]] = ()
) -> tuple[ModelFiles, PromptEncoder, list[PromptSet], list[PromptSet], list[list[Problem]]]:
    """The model without its weights, and each source's prompts for training and for evaluation.

    Last come each source's held-out problems, also those past `eval.max_prompts`.
    """
    train, held_out = read_prompt_sets(config.data, code, training)
    if not config.teacher:
        check_rewarded(train + held_out)
    if config.data.eval:
        train = without_evaluated(train, held_out, config.data.hold_out_by)
    evaluated, held_out = [one.problems for one in held_out], keep_first(held_out, config.eval.max_prompts)
    model = ModelFiles(config.model, "name", revision)
    if config.model.revision and Path(config.model.name).is_absolute():
        raise InputError(f"model.revision is for a hub model, and {config.model.name} is a folder. Remove it.")
    refuse_agents(problems := [problem for one in train + held_out for problem in one.problems])
    problems += [example.problem for table in worked for example in table]
    encoder = PromptEncoder(config.data, model.tokenizer, find_image_tokens(config, model, problems))
    if config.model.adapter and model.name != config.model.name:
        logger.warning("model.name is an adapter too. Only its base is used, with model.adapter on it.")
    for prompt_set in train:
        prepare(prompt_set, encoder, code.scorer, _prompt_limit(config, model, "rollout"))
    for prompt_set in held_out:
        prepare(prompt_set, encoder, code.scorer, _prompt_limit(config, model, "eval"))
    return model, encoder, train, held_out, evaluated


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
