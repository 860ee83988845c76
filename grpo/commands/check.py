"""`grpo check`: tries a config, its data and its rewards, without loading weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

from grpo.attempts import attempts_at
from grpo.commands.layout import describe_layout, imagine
from grpo.config.schema import Config
from grpo.data.columns import field_name
from grpo.data.loading import Share
from grpo.errors import InputError, public_errors
from grpo.nodes import check_shared
from grpo.objective.notices import notices
from grpo.plan import Plan, make_plan
from grpo.terminal import warn
from rewards.records import Progress, Score
from rewards.scorer import Scorer

TRIAL_ROWS = 2  # of each source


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
        for share in plan.train:
            lines += _try_rewards(plan, share)
        layout, fits = describe_layout(plan, warn)
    verdict = "Nothing stands in the way of training." if fits else "Nothing but memory stands in the way of training."
    return [*lines, *layout, "", verdict], _rows(plan.train)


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


def _try_rewards(plan: Plan, share: Share) -> list[str]:
    """On the gold answer, plain and boxed, and on a completion that answers nothing."""
    tokenizer, stop = plan.model.tokenizer, plan.sampling.stop_token_ids[:1]
    groups = []
    for prompt in share.prompts[:TRIAL_ROWS]:
        gold = "42" if prompt.problem.answer is None else str(prompt.problem.answer)[-2000:]
        gold = gold.encode(errors="replace").decode()
        texts = [gold, *[f"\\boxed{{{gold}}}"] * (len(gold) < 60 and "\n" not in gold), "I do not know."]
        encoded = (tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
        groups.append(attempts_at(prompt, [((*ids, *stop), bool(stop)) for ids in encoded], tokenizer, stop, 0))
    scores = plan.scorer.score(groups, Progress(0, plan.config.train.steps))
    for label in groups[0][0].rewards:
        if all(label in score.failures for group in scores for score in group):
            raise InputError(f"The reward {label} failed on every trial completion of {share.source.path}. Mend it.")
    return [
        f"\nThe first prompt of {share.source.title}, as the model reads it:",
        *(f"  | {line}" for line in groups[0][0].rendered_prompt.split("\n")),
        "Rewards for made-up completions of it:",
        *(f"  {_short(a.completion):<44} {_parts(score)}" for a, score in zip(groups[0], scores[0], strict=True)),
    ]


def _short(text: str) -> str:
    return repr(text if len(text) <= 40 else f"…{text[-39:]}")


def _parts(score: Score) -> str:
    shown = {label: "unscored" if value is None else f"{value:.3g}" for label, value in score.parts.items()}
    return ", ".join(f"{label} {'failed' if label in score.failures else text}" for label, text in shown.items())


def _rows(shares: Sequence[Share]) -> Iterator[dict[str, Any]]:
    for share in shares:
        for problem in share.problems:
            source = {"source": share.source.title} if len(shares) > 1 else {}
            dropped = {"dropped": share.dropped[problem]} if problem in share.dropped else {}
            yield {"prompt": problem.content, "answer": problem.answer, **source, **dropped}
