"""`grpo check`: tries a config's data, rewards and environments, and estimates the memory, without loading weights."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

from grpo.cluster.placement import Machine
from grpo.commands.agent_check import AgentCheck
from grpo.commands.episode_check import EpisodeCheck, bracketed
from grpo.commands.reward_check import Finding, RewardCheck, show_prompt
from grpo.config.schema import Config
from grpo.data.columns import field_name
from grpo.data.loading import PromptSet
from grpo.errors import InputError, logger, public_errors
from grpo.objective.notices import notices
from grpo.preflight.checks import check_named_rewards, check_shared
from grpo.preflight.memory import GIB, estimate, main_memory
from grpo.preflight.plan import make_plan
from grpo.preflight.types import Plan
from grpo.preflight.worked import WorkedTable
from grpo.runs.secrets import find_secrets, start_user_code
from rewards.records import Progress

GPUS_PER_NODE, CORES_PER_GPU = 8, 8
LEARNER_FIX = "Raise learner.workers, set lora.rank, or lower learner.micro_batch_tokens"
WORKER_FIX = "Raise rollout.tensor_parallel, or lower rollout.kv_cache_gib"
SHARED_FIX = "A sync needs the weights of both sides on it. Use more GPUs, or a smaller model"
MAIN_MEMORY_FIX = "Set lora.rank, or use more machines. A GPU that the two sides do not share offloads nothing"
CPU_FIX = "Choose a smaller model, set lora.rank, or lower learner.workers and rollout.workers"


def run_check(config: Config, gpus: str | None = None) -> tuple[list[str], Iterator[dict[str, Any]]]:
    """The report's lines, and the training rows."""
    hypothetical = parse_gpus(gpus) if gpus is not None else []
    with public_errors(), start_user_code(config, keep_going=True) as code:
        is_rl = bool(config.data.train)
        plan = make_plan(config, code, training=is_rl, only_warm_up=not is_rl, hypothetical=hypothetical)
        for model in plan.models:
            model.check_weights()
        check_named_rewards(plan)
        check_shared(plan, Path(config.output_dir or "runs").absolute())
        lines = [f"Model: {plan.summary()}", *plan.worked_summary(), *[f"Objective: {config.objective()}"] * is_rl]
        for notice in notices(config.algorithm, config.train.updates, config.max_staleness > 0):
            logger.warning(notice)
        forms = {label: signature.form for label, signature in code.scorer.signatures().items()}
        for reward in config.rewards:
            how = "built in" if reward.implementation else f"{forms[reward.title]} form"
            lines.append(f"Reward {reward.title}: {how}, weight {reward.weight:g}")
        lines += plan.pass_summary()
        for kind, shares in (("Training", plan.train), ("Evaluation", plan.held_out)):
            lines += [line for share in shares for line in _describe_source(kind, share)]
        lines += [line for table in plan.worked.tables for line in _describe_worked(table, plan)]
        faults = []
        for share in [*plan.train, *_only_evaluated_environments(plan)]:
            report, findings = _try_source(share, plan)
            lines += report
            for finding in findings:
                faults.append(f"on {share.source.title}, {finding.headline}.")
                logger.warning(f"{faults[-1]} {finding.detail}")
        layout, fits = _describe_placement(plan)
    return [*lines, *layout, "", *_verdict(faults, fits, bool(config.environments))], _rows(plan.train)


def _only_evaluated_environments(plan: Plan) -> list[PromptSet]:
    trained = {None, *(share.problems[0].layout.environment for share in plan.train)}
    return [share for share in plan.held_out if share.problems[0].layout.environment not in trained]


def _try_source(share: PromptSet, plan: Plan) -> tuple[list[str], list[Finding]]:
    """Plays an episode if the source has an environment, and then tries its rewards."""
    config, scorer, tokenizer, stops = plan.config, plan.code.scorer, plan.model.tokenizer, plan.sampling.stop_token_ids
    layout, lines, findings, played = share.problems[0].layout, [], [], None
    if layout.environment:
        longest = plan.engine_spec.max_length
        if layout.environment.settings.is_agent:
            episode: AgentCheck | EpisodeCheck = AgentCheck(share, plan.conversations, plan.sampling, longest)
        else:
            episode = EpisodeCheck(share, scorer, plan.conversations, stops, longest)
        lines = list(map(find_secrets(config).scrub, episode.report()))  # a tool's error may quote its key
        findings, played = episode.findings, episode.played
        if not played or not scorer.signatures(layout.rewards):
            return lines, findings
    if not layout.rewards:
        rendered = tokenizer.decode(list(share.prompts[0].token_ids), clean_up_tokenization_spaces=False)
        return [*show_prompt(share, rendered), "Only the teacher scores its samples."], []
    check = RewardCheck(share, scorer, tokenizer, stops, Progress(0, config.train.steps), len(plan.train), played)
    return [*lines, *check.report()], [*findings, *check.findings()]


def parse_gpus(gpus: str) -> list[Machine]:
    """The machines that `--gpus COUNTxGIB` stands for."""
    found = re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,3})", gpus)
    if not found:
        raise InputError(f"--gpus is {gpus!r}. Give their number and each one's GiB, such as 8x80.")
    count, memory = int(found[1]), int(found[2]) * GIB
    counts = [min(GPUS_PER_NODE, count - first) for first in range(0, count, GPUS_PER_NODE)]
    return [Machine("the imagined machine", CORES_PER_GPU * n, 0, n, "imagined", memory, True) for n in counts]


def _describe_placement(plan: Plan) -> tuple[list[str], bool]:
    """The report's lines on placement and memory, and whether the run fits."""
    config, placement, need = plan.config, plan.placement, estimate(plan)
    ranks, workers, each = placement.ranks, placement.workers, config.rollout.tensor_parallel
    machines, on_gpus = placement.machines, placement.device == "cuda"
    where = machines[0].name if len(machines) == 1 else f"{len(machines)} nodes"
    learner, worker = need.learning, need.sampling
    if on_gpus:
        has = f"{sum(m.gpus for m in machines)} × {machines[0].gpu_name} GPU of {_gib(placement.gpu_memory)}"
        shares = ("1 GPU", "the same GPU, in turns" if placement.shares_gpus else f"{each} GPU")
        peaks = [("the learner", learner, LEARNER_FIX), *[("a rollout worker", worker, WORKER_FIX)] * bool(workers)]
        if placement.shares_gpus:
            fix = LEARNER_FIX if learner > placement.gpu_memory else SHARED_FIX
            peaks = [("a shared GPU", need.shared(plan.engine_spec.turns), fix)]
        room = placement.gpu_memory
    else:
        room = sum(machine.memory for machine in machines)
        has = f"{sum(machine.cores for machine in machines)} cores and {_gib(room)}"
        shares = (f"{placement.learner.threads} threads", f"{placement.worker.threads * each} threads")
        peaks = [("all processes together", need.everything, CPU_FIX)]
        if max(learner, worker) > (largest := max(machine.memory for machine in machines)) and len(machines) > 1:
            peaks, room = [("one process", max(learner, worker), CPU_FIX)], largest
    store = "shared memory" if len(machines) == 1 else "shared memory, and a stream between nodes"
    transport = (
        f"object-store ({store})" if plan.engine_spec.transport == "object-store" else plan.engine_spec.transport
    )
    sampling = [
        f"  rollout workers: {workers} × {shares[1]}, about {_gib(worker)} on each device ({_parts(need.worker)})",
        f"  an engine draws up to {plan.engine_spec.concurrency:,} samples at once",
        f"  weights travel by {transport}",
    ]
    lines = [
        f"\nPlacement on {where}, with {has}:",
        *([f"  {plan.gpu_summary()}"] if on_gpus else []),
        f"  learner: {ranks} × {shares[0]}, about {_gib(learner)} each ({_parts(need.learner)})",
        *(sampling if workers else []),
        *(f"  peak for {what}: about {_gib(peak)} of {_gib(room)}" for what, peak, _ in peaks),
    ]
    fits = [_warn_unless_fits(what, peak, room, fix) for what, peak, fix in peaks]
    if on_gpus:
        needs = {machine: main_memory(plan, need, machine) for machine in machines}
        fullest = min(machines, key=lambda machine: machine.memory - sum(needs[machine].values()))
        what, peak = f"the main memory of {fullest.name}", sum(needs[fullest].values())
        of = f" of {_gib(fullest.memory)}" if fullest.memory else ""  # --gpus does not say how much there is
        lines.append(f"  peak for {what}: about {_gib(peak)}{of} ({_parts(needs[fullest])})")
        fits.append(_warn_unless_fits(what, peak, fullest.memory or peak, MAIN_MEMORY_FIX))
    return lines, all(fits)


def _warn_unless_fits(what: str, peak: float, room: float, fix: str) -> bool:
    if peak > room:
        logger.warning(
            f"this will probably not fit: the peak for {what} is about {_gib(peak)}, of {_gib(room)}. {fix}."
        )
    return peak <= room


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def _parts(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size >= 0.05 * GIB)


def _verdict(faults: Sequence[str], fits: bool, has_environment: bool) -> list[str]:
    if not faults:
        return [f"Nothing {'' if fits else 'but memory '}stands in the way of training."]
    start = "Training can start, but" if fits else "Memory stands in the way of training, and"
    what = "this" if has_environment else "the rewards"
    return [f"{start} mend {what} first:", *(f"  {fault}" for fault in faults)]


def _describe_source(kind: str, share: PromptSet) -> list[str]:
    lengths = sorted(len(prompt.token_ids) for prompt in share.prompts)
    layouts = dict.fromkeys(problem.layout for problem in share.problems)
    fields = dict.fromkeys(
        f"prompt from {'the template' if layout.is_templated else field_name(layout.prompt_field)}, "
        + (f"options from {', '.join(layout.options.columns)}, " if layout.options.fields else "")
        + (f"images from {layout.image_column}, " if layout.image_column else "")
        + f"answer from {field_name(layout.answer_field) or 'no column'}"
        for layout in layouts
    )
    faults = list(share.dropped.values())
    return [
        f"\n{kind} source {share.source.title}: {len(share.problems):,} rows of {share.source.path}",
        *(f"  {field}" for field in fields),
        f"  prompt tokens: shortest {lengths[0]}, median {median_low(lengths)}, longest {lengths[-1]}",
        *([f"  dropped: {faults.count(f):,}, for {f}" for f in dict.fromkeys(faults)] or ["  dropped: none"]),
    ]


def _describe_worked(table: WorkedTable, plan: Plan) -> list[str]:
    lines = [f"\nWorked examples: {len(table.examples):,} from {table.name}"]
    lines += [f"  dropped: {count:,}, for {fault}" for fault, count in table.dropped.items()] or ["  dropped: none"]
    for text in bracketed(table.examples[0], plan.model.tokenizer) if table.examples else ():
        lines += ["  the first, with the tokens that are trained on in ⟦brackets⟧:", textwrap.indent(text, "    ")]
    return lines


def _rows(shares: Sequence[PromptSet]) -> Iterator[dict[str, Any]]:
    for share in shares:
        for problem in share.problems:
            source = {"source": share.source.title} if len(shares) > 1 else {}
            dropped = {"dropped": share.dropped[problem]} if problem in share.dropped else {}
            yield {"prompt": problem.content, "answer": problem.answer, **source, **dropped}
