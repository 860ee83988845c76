"""An audit as a table and a few sentences."""

import math
from collections.abc import Iterator

from grpo.config.algorithm import KLSettings
from grpo.experiments.kl_audit.findings import Audit, Finding
from grpo.experiments.kl_audit.source import MAX_BATCHES
from grpo.experiments.kl_audit.statistics import Bounds
from grpo.experiments.kl_audit.terms import UNBIASED
from grpo.runs.terminal import columns, printable

SMALL = 0.25  # A bias below this turns the gradient by under 15°, and is no reason to change the term.


def report(audit: Audit) -> Iterator[str]:
    if not audit.at_reference:
        yield f"Step {audit.step}: a KL of {audit.kl_per_token:.3g} for each token, from {len(audit.batches)} batches."
        yield "Sizes are relative to the norm of the reverse KL's gradient, with 95% intervals.\n"
        header = ["term", "level", "weighted", "bias", "noise", "pull", "beta for the same pull", ""]
        yield from columns([header, *(_cells(audit, each) for each in audit.findings)])
        if any(each.misses_tail for each in audit.findings):
            yield "* Its expectation rests on samples too rare to have been drawn, so its interval may miss the truth."
        yield f"\n{_balance(audit)}\n"
    yield printable(advice(audit))


def advice(audit: Audit) -> str:
    own, start = audit.own, f"At step {audit.step}"
    if audit.at_reference:
        return f"{start} the policy equals its reference, where the exact gradient is 0 and no bias is defined."
    if not audit.square.is_clear:
        needed = _needed(audit, 2 * audit.square.margin, max(audit.square.value, audit.square.margin / 2))
        return f"{start} the samples do not settle it, as the exact gradient is lost in their noise: {needed}."
    # Unweighted k2 is as good as the weighted one only in a batch's first update.
    safe = [kl for kl in UNBIASED if kl.importance_weighted or not kl.as_loss]
    best = min((each for each in audit.findings if each.kl in safe), key=lambda each: each.noise)
    beta = f" at beta {same:.2g}" if (same := audit.same_pull(best)) > 0 else ""
    other = f"{name(best.kl)}{beta}, the least noisy of the unbiased terms ({best.noise:.2f})"
    if own.kl.term == "none":
        return f"{start} the run has no KL term, and if it should stay near its reference, use {other}."
    has_bias = f"{name(own.kl)} has a bias of {_bounds(own.bias)} and a noise of {own.noise:.2f}"
    if own.kl in UNBIASED:
        choice = "keep it" if own.noise <= (1 + SMALL) * best.noise else f"for less noise use {other}"
        return f"{start} {has_bias}, and is unbiased in theory, so {choice}."
    if own.bias.low > SMALL:
        return f"{start} {has_bias}, so to regularise the reverse KL, use {other}."
    if own.bias.high < SMALL and own.misses_tail:
        return f"{start} {has_bias}, but that leaves out samples too rare to be drawn, so to be sure, use {other}."
    if own.bias.high < SMALL:
        return f"{start} {has_bias}, which is close enough to the reverse KL's gradient to keep it."
    width, distance = (own.bias.high**2 - own.bias.low**2) / 2, abs(own.bias.value**2 - SMALL**2)
    needed = _needed(audit, width, max(distance, SMALL**2 / 2))
    return f"{start} {has_bias}, so the samples do not settle whether the bias is above {SMALL}: {needed}."


def name(kl: KLSettings) -> str:
    return kl.summary().partition(", beta")[0]


def _needed(audit: Audit, margin: float, wanted: float) -> str:
    """A margin falls at least as fast as the root of the number of batches grows."""
    count = len(audit.batches) * max((margin / wanted) ** 2, 2) if wanted else math.inf
    if not count <= MAX_BATCHES:
        return f"that would take over {MAX_BATCHES} batches, so raise train.prompts_per_step too"
    return f"about --batches {math.ceil(count)} would"


def _cells(audit: Audit, found: Finding) -> list[str]:
    kl, bias = found.kl, _bounds(found.bias) + " *" * found.misses_tail
    figures = [bias, _number(found.noise), _number(found.pull.value), _number(audit.same_pull(found), ".2g")]
    return [str(kl.term), kl.level or "", "yes" * kl.importance_weighted, *figures, "the run's" * (found is audit.own)]


def _balance(audit: Audit) -> str:
    found, kl = audit.balance, audit.algorithm.kl
    if found.reward_noise == 0 and found.reward_size.value == 0:
        return "Under the run's own settings the reward has no gradient: every advantage was zero."
    lines = [
        f"Under the run's own settings, the reward's gradient has a size of {_bounds(found.reward_size)}, a noise of "
        f"{_number(found.reward_noise)}, and an angle of {_bounds(found.reward_angle, '.0f')} degrees to the KL's.",
        f"It pushes away from the reference with {_bounds(found.reward_push)}.",
    ]
    if kl.term != "none":
        lines.append(
            f"At beta {kl.beta:.3g} the run's term pulls back with {_bounds(found.term_pull)}, and its gradient is "
            f"{_bounds(found.term_to_reward)} times the size of the reward's."
        )
    return "\n".join(lines)


def _bounds(found: Bounds, style: str = ".2f") -> str:
    return f"{_number(found.value, style)} ({_number(found.low, style)} to {_number(found.high, style)})"


def _number(value: float, style: str = ".2f") -> str:
    return "-" if math.isnan(value) else format(value, f"z{style}")
