"""One line for each choice that does nothing or is known to be biased. Such choices stay open for ablations."""

from operator import attrgetter
from typing import Any

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.idle import idle_in_objective
from grpo.config.plugins import Plugin


def notices(settings: AlgorithmSettings, updates: int, stale: bool = False) -> list[str]:
    """`updates` is the number of updates for each batch. A preset's own KL term gets no notice; see docs/kl.md."""
    kl, preset = settings.kl, AlgorithmSettings(name=settings.name)
    checks = {
        "exact is biased before the baseline, as only the part of it that is in the reward gets rescaled.": (
            kl.term == "exact"
            and settings.kl_before_baseline
            and (settings.baseline, settings.scale) != ("leave-one-out", "none")
            and not settings.advantage
        ),
        "where rewards are equal, the scaling blows the KL penalty up to full size, whatever beta is. "
        "Try algorithm.scale=none or algorithm.kl.enters=after-scaling.": (
            settings.kl_before_baseline and settings.scale != "none"
        ),
        "where a group's rewards are nearly equal and the greedy sample's differs, the scaling blows the advantages "
        "up. Try algorithm.scale=none.": settings.needs_greedy_sample and settings.scale == "group",
        f"{settings.aggregation} aggregation weighs samples by their length, which biases {kl.term}. "
        "Try algorithm.aggregation=constant.": (
            kl.term != "none" and settings.aggregation != "constant" and not _term_bias(settings)
        ),
        "k2-as-loss is biased after a batch's first update. Try algorithm.kl.importance_weighted=true.": (
            updates > 1 and kl.term == "k2-as-loss" and not kl.importance_weighted
        ),
        "stale samples bias the gradient without importance weights. Set algorithm.mismatch.correction=truncate.": (
            stale and settings.mismatch.correction == "none" and settings.surrogate != "probability-mask"
        ),
        "reinforce is biased after a batch's first update, as it has no ratio. Try algorithm.surrogate=token-ratio.": (
            updates > 1 and settings.surrogate == "reinforce"
        ),
    }
    is_default = kl.term == preset.kl.term and not (kl.importance_weighted or kl.level)
    checks |= _plugin_checks(settings)
    biases = [] if is_default else _term_bias(settings)
    return [*biases, *_idle(settings, preset, updates), *(notice for notice, applies in checks.items() if applies)]


def _idle(settings: AlgorithmSettings, preset: AlgorithmSettings, updates: int) -> list[str]:
    """A β of 0 beside no term, and a penalty after the scaling beside a term in the loss, only say what is so."""
    return [
        f"algorithm.{key} does nothing {reason}."
        for key, reason in idle_in_objective(settings, updates).items()
        if attrgetter(key)(settings) not in (attrgetter(key)(preset), 0, "after-scaling")
    ]


def _plugin_checks(settings: AlgorithmSettings) -> dict[str, Any]:
    surrogate = settings.surrogate
    ignores_settings = isinstance(surrogate, Plugin) and not surrogate.asks_for("settings")
    return {
        f"what algorithm.advantage returns is scaled again, by algorithm.scale={settings.scale}.": (
            settings.advantage and settings.scale != "none"
        ),
        "algorithm.old_kl.penalty is added to your surrogate, and cannot take away a clip that it has.": (
            ignores_settings and settings.old_kl.penalty is not None
        ),
        "dynamic sampling replaces each group whose advantages are all zero, even if your surrogate would have a "
        "gradient there.": isinstance(surrogate, Plugin) and settings.dynamic_sampling.enabled,
    }


def _term_bias(settings: AlgorithmSettings) -> list[str]:
    kl = settings.kl
    if kl.term == "k1-as-loss":
        effect = "has an expected gradient of zero under constant aggregation, and acts on length under the others"
    elif kl.term == "k3-in-reward":
        effect = "is biased: its gradient is that of no divergence"
    elif kl.term == "k3-as-loss" and not kl.importance_weighted:
        effect = "follows the forward KL" + ("" if kl.by_sequence else " at each prefix") + ", not the reverse KL"
    elif kl.as_loss and isinstance(kl.term, str) and not kl.by_sequence:
        effect = "by token is slightly biased: it leaves out a token's effect on the KL of later ones"
    else:
        return []
    return [f"{kl.term} {effect}. See docs/kl.md."]
