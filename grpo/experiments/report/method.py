"""A paragraph on the method, as plain text. It describes the first arm in full, and the others by how they differ."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from grpo.config.data import PYTHON_ROWS, Source
from grpo.config.schema import Config
from grpo.experiments.report.settings_text import changed_settings, further_settings, last_name, listed
from grpo.experiments.report.statistics import CONFIDENCE
from grpo.experiments.report.study import Arm, Run, Study, experiment_settings
from rewards.controls import SHUFFLED


def method_paragraph(study: Study) -> str:
    sentences: list[str] = []
    for supervised in (False, True):  # a supervised run is no variant of an RL run
        arms = [(arm, arm.config) for arm in study.arms if arm.config and arm.is_supervised == supervised]
        if not arms:
            continue
        (first, config), *others = arms
        who = f"the arm {first.name}" if len(study.arms) > 1 else "each run" if len(first.runs) > 1 else "the run"
        training = _supervised_training if supervised else _reinforcement_learning
        sentences += training(first, config, f"{who[0].upper()}{who[1:]} trains {_model(first, config)}")
        if further := further_settings(config, supervised):
            sentences.append(f"It also has {listed(further)}.")
        sentences += _evaluation(first, config)
        if changes := [f"{arm.name} has {_changes(first, config, arm, own)}" for arm, own in others]:
            sentences.append(f"Compared with {first.name}, {'; '.join(changes)}.")
    for tell in (_images, _control, _fork, _seeds, _caveats):
        sentences += _by_arm(study.arms, tell)
    return " ".join([*sentences, *_intervals(study)])


def _by_arm(arms: Sequence[Arm], tell: Callable[[Arm], Iterable[str]]) -> Iterator[str]:
    """Makes a sentence of each clause, which names the arms that it holds for unless that is all of them."""
    names = defaultdict(list)
    for arm in arms:
        for clause in dict.fromkeys(tell(arm)):
            names[clause].append(arm.name)
    for clause, own in names.items():
        everywhere = "In every arm, " + clause if len(arms) > 1 else clause[0].upper() + clause[1:]
        yield f"{everywhere}." if len(own) == len(arms) else f"In {listed(own)}, {clause}."


def _reinforcement_learning(arm: Arm, config: Config, opening: str) -> Iterator[str]:
    train, rollout, warm_up = config.train, config.rollout, config.supervised
    prompts = _counted(_facts(arm, "training_prompts"), "prompt")
    yield f"{opening} by reinforcement learning on {prompts} from {_sources(config.data.sources(False))}."
    if warm_up and warm_up.steps:
        yield f"It starts with a supervised warm-up {_warm_up(arm, config)}, after which the steps are counted from 0."
    if warm_up and warm_up.weight:
        batch = f"{_counted([warm_up.batch_size], 'worked example')} from {_sources(warm_up.data)}"
        yield f"Each step of reinforcement learning adds the loss on {batch}, with a weight of {warm_up.weight:g}."
    yield from _scoring(config)
    if teacher := config.teacher:
        yield f"The teacher is {_named(teacher.name, _facts(arm, 'teacher_revision') or [teacher.revision])}."
    yield f"The objective is {config.objective()}."
    if config.thins:
        yield "Groups whose advantages are all zero are thinned at random, and weighted to keep the expected gradient."
    if config.model.reference:
        yield f"The reference is {_named(config.model.reference, _facts(arm, 'reference_revision'))}."
    steps = _counted([run.planned_steps for run in _described(arm)], "step")
    length = f"{train.passes:g} times the training prompts in {steps}" if train.passes else steps
    rise = f"rises over {_counted([train.warmup_steps], 'step')} and then " if train.warmup_steps else ""
    yield (
        f"Training takes {length}, each with {_counted([train.prompts_per_step], 'prompt')} and "
        f"{_counted([rollout.group_size], 'sample')} a prompt, drawn at temperature {rollout.temperature:g} with "
        f"{_limit(config, rollout.max_new_tokens)}."
    )
    yield f"The optimiser is AdamW, whose learning rate {rise}{_rate(train.learning_rate, train.schedule)}."


def _supervised_training(arm: Arm, config: Config, opening: str) -> Iterator[str]:
    yield f"{opening} by supervised learning {_warm_up(arm, config)}."
    if config.rewards and _is_evaluated(arm):
        yield from _scoring(config)


def _warm_up(arm: Arm, config: Config) -> str:
    settings = config.supervised
    assert settings
    return (
        f"on {_counted(_facts(arm, 'worked_examples'), 'worked example')} from {_sources(settings.data)}, for "
        f"{_counted([settings.steps], 'step')} of {_counted([settings.batch_size], 'example')}, with AdamW at a "
        f"learning rate that {_rate(settings.learning_rate, settings.schedule)}"
    )


def _rate(rate: float, schedule: str) -> str:
    return f"stays at {rate:g}" if schedule == "constant" else f"falls from {rate:g} on a {schedule} schedule"


def _model(arm: Arm, config: Config) -> str:
    model, lora = config.model, config.lora
    name = _named(model.name, _facts(arm, "model_revision") or [model.revision])
    if model.adapter:
        return f"the LoRA adapter {last_name(model.adapter)} of {name}"
    return f"a LoRA adapter (rank {lora.rank}, alpha {lora.alpha}) of {name}" if lora.rank else name


def _named(model: str, revisions: Sequence[str | None]) -> str:
    known = [revision[:12] if len(revision) == 40 else revision for revision in revisions if revision]
    name = model if model == last_name(model) else f"the local model {last_name(model)}"
    return f"{name} (revision {listed(known)})" if known else name


def _sources(sources: Sequence[Source]) -> str:
    def named(source: Source) -> str:
        name = "rows passed from Python" if source.path == PYTHON_ROWS else last_name(source.path)
        details = [source.subset, source.weight and f"weight {source.weight:g}", source.keep and "filtered"]
        return f"{name} ({', '.join(map(str, known))})" if (known := list(filter(None, details))) else name

    return listed(map(named, sources))


def _scoring(config: Config) -> Iterator[str]:
    for environment in config.environments.values():
        saved = environment.model_dump()
        code = [name.rpartition("/")[2].rpartition(":")[2] for name in (saved["factory"] or "", *saved["tools"])]
        parts = [f"the environment {code[0]}"] * bool(code[0]) + [f"the tool {name}" for name in code[1:]]
        parts += [f"the agent {(saved['agent'] or '').rpartition(':')[2]}"] * bool(saved["agent"])
        parts += ["an agent"] * bool(saved["command"])
        parts += [f"the verifiers taskset {(saved['verifiers'] or '').rpartition('/')[2]}"] * bool(saved["verifiers"])
        parts += ["an OpenEnv server"] * bool(saved["openenv"]) + ["the tools of MCP servers"] * bool(saved["mcp"])
        sources = config.data.sources(False) + config.data.sources(True)
        own = [source for source in sources if (source.environment or config.environment) == environment]
        where = f" from {listed(dict.fromkeys(s.title for s in own))}" if 0 < len(own) < len(sources) else ""
        turns = _counted([environment.max_turns], "turn")
        yield f"A sample{where} is an episode of at most {turns} with {listed(parts)}."
    parts = [f"{reward.title} (weight {reward.weight:g})" for reward in config.rewards]
    if parts := parts + ["any reward of the environment's"] * bool(config.environments):
        chosen = any(source.rewards for source in config.data.sources(False) + config.data.sources(True))
        yield f"Samples are scored by {listed(parts)}{', as far as their source uses each' * chosen}."


def _limit(config: Config, tokens: int) -> str:
    return f"at most {_counted([tokens], 'new token')}{' a turn' * bool(config.environments)}"


def _evaluation(arm: Arm, config: Config) -> Iterator[str]:
    data, own = config.data, config.eval
    if not _is_evaluated(arm):
        yield "It is not evaluated on held-out prompts, so its results are means over the last tenth of its steps."
        return
    origin = _sources(data.sources(True)) if data.eval else "the same data"
    temperature = config.rollout.temperature if own.temperature is None else own.temperature
    cuts = [f"top-p {config.eval_top_p:g}"] * (config.eval_top_p < 1)
    cuts += [f"top-k {config.eval_top_k}"] * (config.eval_top_k > 0)
    drawn = f"{_counted([own.samples], 'sample')} a prompt at {listed([f'temperature {temperature:g}', *cuts])}"
    yield (
        f"It is evaluated on {_counted(_held_out(arm), 'held-out prompt')} from {origin}, by "
        f"{drawn if temperature else 'greedy decoding'} with "
        f"{_limit(config, own.max_new_tokens or config.rollout.max_new_tokens)}."
    )
    deciders = [label for found in _facts(arm, "pass_rewards") for labels in found.values() for label in labels]
    if deciders:
        labels = " or ".join(dict.fromkeys(deciders))
        yield f"Whether a sample passes goes by its {labels} reward, which must reach {own.pass_threshold:g}."


def _is_evaluated(arm: Arm) -> bool:
    if arm.finished or not arm.config:
        return any(run.evaluations for run in arm.finished)
    return bool(arm.config.data.eval or arm.config.data.eval_fraction)


def _changes(first: Arm, base: Config, arm: Arm, config: Config) -> str:
    """The settings that differ, and then what came of them."""
    found = changed_settings(base, config, arm.is_supervised)
    for fact, noun in (("training_prompts", "training prompt"), ("worked_examples", "worked example")):
        if (counts := _facts(arm, fact)) and counts != _facts(first, fact):
            found.append(_counted(counts, noun))
    if (counts := _held_out(arm)) and counts != _held_out(first):
        found.append(_counted(counts, "held-out prompt"))
    if (revisions := _facts(arm, "model_revision")) and revisions != _facts(first, "model_revision"):
        found.append(_named(config.model.name, revisions))
    return listed(found or ["the same settings"])


def _images(arm: Arm) -> Iterator[str]:
    trained = {
        "none": "its tower and projector frozen",
        "projector": "its tower frozen",
        "all": "its tower trained too",
    }
    given = arm.config.model.processor_kwargs if arm.config else {}
    processor = (
        f", and its processor set to {listed(f'{key}={value}' for key, value in given.items())}" if given else ""
    )
    for parts in _facts(arm, "trained_vision"):
        yield f"the model is shown images, with {trained[parts]}{processor}"


def _control(arm: Arm) -> Iterator[str]:
    if arm.control == SHUFFLED:
        yield "as a control, each prompt in training shows another row's image, and each in evaluation its own"
    elif arm.control:
        reward = "a fair coin" if arm.control == "random" else "one for the form of the answer alone"
        yield f"as a control, the reward in training is {reward}, and that in evaluation is the real one"


def _fork(arm: Arm) -> Iterator[str]:
    for fork in _facts(arm, "fork"):
        origin = "an earlier run, whose checkpoint it goes on from" if "checkpoint" in fork else "a shared base run"
        changes = f", and the fork changes {listed(fork['changes'])}" if fork.get("changes") else ""
        yield f"a run's steps up to step {fork['step']:,} are those of {origin}{changes}"


def _seeds(arm: Arm) -> Iterator[str]:
    outcomes = defaultdict(list)
    for run in sorted(arm.runs, key=lambda run: run.seed):
        outcomes[run.status if run.status in ("finished", "failed") else "did not finish"].append(run.seed)
    order = [outcome for outcome in ("finished", "failed", "did not finish") if outcome in outcomes]
    clause = ", and ".join(f"seed{'s' * (len(outcomes[each]) > 1)} {listed(outcomes[each])} {each}" for each in order)
    if not arm.finished:
        yield clause + (", so the results are provisional" if arm.counted else ", so there are no results")
    else:
        yield clause + "; only the finished count" * (len(order) > 1)


def _caveats(arm: Arm) -> Iterator[str]:
    if early := [f"seed {run.seed} ended early at step {run.early_end:,}" for run in arm.runs if run.early_end]:
        yield listed(early)
    settings = [experiment_settings(run.config) for run in arm.counted if run.config]
    if any(own != settings[0] for own in settings):
        yield "the runs differ in more than their seed, and the first is described"
    if any(entry.get("altered") for run in arm.counted for entry in run.facts.get("resumes", [])):
        yield "a run was altered when it was resumed, and its last settings are described"


def _intervals(study: Study) -> Iterator[str]:
    counts = {len(arm.counted) for arm in study.arms} - {0}
    if max(counts, default=0) > 1:
        alone = ", except that a single seed gives no interval" * (1 in counts)
        yield f"A result is the mean over seeds, with a {CONFIDENCE:.0%} interval from Student's t distribution{alone}."
    elif counts:
        yield "Each result is from a single seed, so it has no interval."
    seeds = {arm.name: {run.seed for run in arm.finished} for arm in study.arms}
    shared = [(arm.baseline, len(seeds[arm.name] & seeds[arm.baseline])) for arm in study.arms if arm.baseline]
    if baselines := list(dict.fromkeys(name for name, pairs in shared if pairs)):
        baseline = f"the baseline, {baselines[0]}," if len(baselines) == 1 else "each arm's baseline"
        caveat = ", and their intervals are not corrected for the number of comparisons"
        yield f"Differences from {baseline} are paired by seed{caveat * any(pairs > 1 for _, pairs in shared)}."


def _described(arm: Arm) -> list[Run]:
    return arm.counted or arm.runs


def _facts(arm: Arm, name: str) -> list[Any]:
    """The distinct values that the arm's runs have for a field of run.json. An older run may lack it."""
    values = [run.facts[name] for run in _described(arm) if run.facts.get(name)]
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _held_out(arm: Arm) -> list[int]:
    return sorted({row["prompts"] for run in _described(arm) for row in run.evaluations[-1:] if "prompts" in row})


def _counted(counts: Sequence[int | None], noun: str) -> str:
    """Such as `1 step` or `10 to 12 steps`, and only `steps` if no count is known."""
    if not (known := sorted({count for count in counts if count})):
        return f"{noun}s"
    return f"{' to '.join(dict.fromkeys(f'{n:,}' for n in (known[0], known[-1])))} {noun}{'s' * (known != [1])}"
