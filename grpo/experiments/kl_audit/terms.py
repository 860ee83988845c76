"""Which gradients the audit measures, as objectives for the learner."""

from collections.abc import Sequence
from typing import Any

from grpo.config.algorithm import AlgorithmSettings, KLSettings, MismatchSettings, RandomPrefixSettings
from grpo.config.plugins import Plugin
from grpo.learner.probes import Probe
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup


def _term(term: str | Plugin, level: str | None, weighted: bool = False, **more: Any) -> KLSettings:
    return KLSettings.model_validate({"term": term, "level": level, "importance_weighted": weighted, "beta": 1, **more})


EXACT = _term("exact", "token")
K3_AS_LOSS, K3_OF_SEQUENCE = _term("k3-as-loss", "token"), _term("k3-as-loss", "sequence")
# The rows of the table in docs/kl.md. These have the reverse KL's gradient as their expectation.
UNBIASED = [
    EXACT,
    _term("k1-in-reward", "sequence"),
    _term("k1-in-reward", "token"),
    _term("k2-as-loss", "sequence"),
    _term("k2-as-loss", "sequence", True),
    _term("k3-as-loss", "sequence", True),
]
TABLE = [
    *UNBIASED,
    _term("k2-as-loss", "token"),
    _term("k2-as-loss", "token", True),
    _term("k3-as-loss", "token", True),
    _term("exact-as-loss", "token"),
    K3_OF_SEQUENCE,
    K3_AS_LOSS,
    _term("k3-in-reward", "sequence"),
    _term("k3-in-reward", "token"),
    _term("k1-as-loss", "token"),
    _term("k1-as-loss", "sequence"),
    _term("none", None),
]


def as_row(kl: KLSettings) -> KLSettings:
    """A run's term as the table would have it."""
    if kl.term == "none":
        return _term("none", None)
    place = kl.place if isinstance(kl.term, Plugin) else None
    return _term(kl.term, "sequence" if kl.by_sequence else "token", kl.importance_weighted, place=place)


def terms_for(own: KLSettings) -> list[KLSettings]:
    """The table's terms, and the run's if it is an estimator of the user's."""
    return TABLE if as_row(own) in TABLE else [*TABLE, as_row(own)]


def as_in_table(kl: KLSettings) -> AlgorithmSettings:
    return AlgorithmSettings(baseline="leave-one-out", scale="none", aggregation="constant", kl=kl)


def probes_for(run: AlgorithmSettings, groups: Sequence[TrainingGroup]) -> list[Probe]:
    """Each term alone. Then, under the run's own settings, the reward alone, and what the run's term adds to it.

    That last is a difference, as a penalty that is scaled along with the reward has no gradient of its own.
    """
    plain = {"entropy_bonus": 0.0, "random_prefix": RandomPrefixSettings(), "mismatch": MismatchSettings()}
    run = run.model_copy(update=plain)
    advantages = compute_advantages(run, groups)
    reward = Probe(run.model_copy(update={"kl": run.kl.model_copy(update={"beta": 0.0})}), advantages)
    return [*(Probe(as_in_table(kl)) for kl in terms_for(run.kl)), reward, Probe(run, advantages, less=reward)]
