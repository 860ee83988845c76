"""`grpo check`: tries a config, its data and its rewards, without loading weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

from grpo.commands.layout import describe_layout, imagine
from grpo.commands.reward_trial import RewardTrial
from grpo.config.schema import Config
from grpo.data.columns import field_name
from grpo.data.loading import Share
from grpo.errors import public_errors
from grpo.nodes import check_shared
from grpo.objective.notices import notices
from grpo.plan import make_plan
from grpo.terminal import warn
from rewards.scorer import Scorer


def run_check(config: Config, gpus: str | None = None) -> tuple[list[str], Iterator[dict[str, Any]]]:
    """The report's lines, and the training rows."""
    imagined = imagine(gpus) if gpus is not None else []
    with public_errors(), Scorer(config.rewards, warn, patient=True) as scorer:
        plan = make_plan(config, scorer, warn, training=True, imagined=imagined)
        for model in plan.models:
            model.check_weights()
        check_shared(plan, Path(config.output_dir or "runs").absolute())
        lines = [f"Model: {plan.summary()}", f"Objective: {config.algorithm.summary()}"]
        for notice in notices(
            config.algorithm, config.train.epochs * config.train.minibatches, config.max_staleness > 0
        ):
            warn(notice)
        forms = {label: signature.form for label, signature in scorer.signatures().items()}
        for reward in config.rewards:
            how = "built in" if reward.implementation else f"{forms[reward.title]} form"
            lines.append(f"Reward {reward.title}: {how}, weight {reward.weight:g}")
        for kind, shares in (("Training", plan.train), ("Evaluation", plan.held_out)):
            lines += [line for share in shares for line in _describe(kind, share)]
        faults = []
        for share in plan.train:
            trial = RewardTrial(plan, share)
            lines += trial.report()
            for finding in trial.findings():
                faults.append(f"on {share.source.title}, {finding.headline}.")
                warn(f"{faults[-1]} {finding.detail}")
        layout, fits = describe_layout(plan, warn)
    return [*lines, *layout, "", *_verdict(faults, fits)], _rows(plan.train)


def _verdict(faults: Sequence[str], fits: bool) -> list[str]:
    if not faults:
        return [f"Nothing {'' if fits else 'but memory '}stands in the way of training."]
    start = "Training can start" if fits else "Memory stands in the way of training"
    return [f"{start}, {'but' if fits else 'and'} mend the rewards first:", *(f"  {fault}" for fault in faults)]


def _describe(kind: str, share: Share) -> list[str]:
    lengths = sorted(len(prompt.token_ids) for prompt in share.prompts)
    layouts = dict.fromkeys(problem.layout for problem in share.problems)
    fields = dict.fromkeys(
        f"prompt from {field_name(layout.prompt_field)}, answer from {field_name(layout.answer_field) or 'no column'}"
        for layout in layouts
    )
    faults = list(share.dropped.values())
    return [
        f"\n{kind} source {share.source.title}: {len(share.problems):,} rows of {share.source.path}",
        *(f"  {field}" for field in fields),
        f"  prompt tokens: shortest {lengths[0]}, median {median_low(lengths)}, longest {lengths[-1]}",
        *([f"  dropped: {faults.count(f):,}, for {f}" for f in dict.fromkeys(faults)] or ["  dropped: none"]),
    ]


def _rows(shares: Sequence[Share]) -> Iterator[dict[str, Any]]:
    for share in shares:
        for problem in share.problems:
            source = {"source": share.source.title} if len(shares) > 1 else {}
            dropped = {"dropped": share.dropped[problem]} if problem in share.dropped else {}
            yield {"prompt": problem.content, "answer": problem.answer, **source, **dropped}
