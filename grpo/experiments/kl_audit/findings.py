"""From one checkpoint's sketches to each term's bias and noise, and to what the reward and β do in the run."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.config.plugins import Plugin
from grpo.experiments.kl_audit.statistics import Array, Bounds, angle, deviation, mean, product, ratio
from grpo.experiments.kl_audit.terms import EXACT, K3_AS_LOSS, K3_OF_SEQUENCE, as_row, terms_for
from grpo.learner.probes import Sketches

ROUNDING = 1e-10  # of k2: log-probs that differ by about 1e-5
UNKNOWN = Bounds(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Measurement:
    step: int
    algorithm: AlgorithmSettings  # the run's, with the β that it had reached
    batches: list[Sketches]  # of `terms.probes_for`


def is_at_reference(batch: Sketches) -> bool:
    """It goes by k2, which is a square. The exact KL's own rounding error is far larger."""
    return batch.metrics["kl/k2"] < ROUNDING


@dataclass(frozen=True)
class Finding:
    """Of one term. All but the last are relative to the norm of the reverse KL's gradient."""

    kl: KLSettings
    bias: Bounds = UNKNOWN
    sampled_bias: Bounds = UNKNOWN  # the same, from the term's sampled gradients alone
    noise: float = math.nan
    pull: Bounds = UNKNOWN  # the part of its expected gradient along the reverse KL's, and so how fast it lowers the KL
    misses_tail: bool = False  # whether the bias depends on samples that are too rare to have been drawn


@dataclass(frozen=True)
class Balance:
    """The reward and the run's term at its β, under the run's own settings. The first three are relative, as above."""

    reward_size: Bounds = UNKNOWN
    reward_noise: float = math.nan
    reward_push: Bounds = UNKNOWN  # the part of the reward's gradient that raises the KL
    reward_angle: Bounds = UNKNOWN  # to the reverse KL's gradient. Above 90°, the reward leads away from the reference.
    term_pull: Bounds = UNKNOWN
    term_to_reward: Bounds = UNKNOWN  # the norm of the term's expected gradient over that of the reward's


class Audit:
    def __init__(self, measured: Measurement) -> None:
        self.step, self.algorithm, self.batches = measured.step, measured.algorithm, measured.batches
        self.kl_per_token = fmean(batch.metrics["kl/exact_reverse"] for batch in self.batches)
        self.at_reference, self.terms = all(map(is_at_reference, self.batches)), terms_for(self.algorithm.kl)
        self.findings, self.balance = [Finding(kl) for kl in self.terms], Balance()
        if not self.at_reference:
            self.exact = self._sampled(EXACT)
            self.square = product(self.exact, self.exact)
            self.norm = math.sqrt(self.square.value) if self.square.value > 0 else math.nan
            self.findings, self.balance = list(map(self._finding, self.terms)), self._balance()
        self.own = self.findings[self.terms.index(as_row(self.algorithm.kl))]

    def same_pull(self, other: Finding) -> float:
        """The β at which another term pulls as the run's does. It is NaN unless both clearly pull."""
        both_pull = self.own.pull.low > 0 and other.pull.low > 0
        return self.algorithm.kl.beta * self.own.pull.value / other.pull.value if both_pull else math.nan

    def rows(self) -> list[dict[str, Any]]:
        run = {"beta": self.algorithm.kl.beta, **_flat(vars(self.balance))}
        shared = {"step": self.step, "kl": self.kl_per_token, "batches": len(self.batches), "run": run}
        return [
            each.kl.model_dump(include={"term", "level", "importance_weighted"})
            | _flat({key: value for key, value in vars(each).items() if key != "kl"})
            | {"same_pull_beta": self.same_pull(each), "own": each is self.own, "at_reference": self.at_reference}
            | shared
            for each in self.findings
        ]

    def _finding(self, kl: KLSettings) -> Finding:
        sampled = self._sampled(kl)
        expected = self._without_tail(kl, sampled)
        return Finding(
            kl=kl,
            bias=self._size(expected - self.exact),
            sampled_bias=self._size(sampled - self.exact),
            noise=deviation(sampled) / self.norm,
            pull=self._pull(expected),
            misses_tail=self._misses_tail(kl),
        )

    def _without_tail(self, kl: KLSettings, sampled: Array) -> Array:
        """Gradients with the same expectation as the term's own, which do not rest on rare samples.

        Much of k3's comes from tokens that the reference likes and the policy hardly ever draws. No affordable number
        of batches shows those, so F of docs/kl.md is summed over the whole vocabulary instead.
        """
        forward = np.stack([batch.of_forward_kl.numpy() for batch in self.batches], dtype=np.float64)
        if kl.term == "k3-in-reward":
            return self.exact - forward
        if self._is_like(K3_OF_SEQUENCE, kl):  # a control variate, for a part of its tail
            return sampled + forward - self._sampled(K3_AS_LOSS)
        return forward if self._is_like(K3_AS_LOSS, kl) else sampled

    def _is_like(self, built_in: KLSettings, kl: KLSettings) -> bool:
        """A user's estimator may restate a built-in one."""
        if not isinstance(kl.term, Plugin):
            return kl == built_in
        return deviation(self._sampled(kl) - self._sampled(built_in)) < 1e-4 * deviation(self._sampled(built_in))

    def _misses_tail(self, kl: KLSettings) -> bool:
        """k3 − k1 is u − 1, whose expectation is 0. Its mean is below that while the large u have not been drawn."""
        if kl != K3_OF_SEQUENCE and (not isinstance(kl.term, Plugin) or self._is_like(K3_AS_LOSS, kl)):
            return False  # it holds only log u, or its tail is known
        on_sums = kl.by_sequence and kl.as_loss  # in the reward, an estimator gets single tokens at either level
        k3, k1 = ("kl/sequence_k3", "kl/sequence_k1") if on_sums else ("kl/mean", "kl/k1")
        return mean(np.array([batch.metrics[k3] - batch.metrics[k1] for batch in self.batches])).high < 0

    def _balance(self) -> Balance:
        reward, term = self._probe(-2), self._probe(-1)
        return Balance(
            reward_size=self._size(reward),
            reward_noise=deviation(reward) / self.norm,
            reward_push=self._pull(-reward),
            reward_angle=angle(reward, self.exact),
            term_pull=self._pull(term),
            term_to_reward=ratio(product(term, term), product(reward, reward)).root(),
        )

    def _size(self, gradients: Array) -> Bounds:
        return ratio(product(gradients, gradients), self.square).root()

    def _pull(self, gradients: Array) -> Bounds:
        return ratio(product(gradients, self.exact), self.square)

    def _sampled(self, kl: KLSettings) -> Array:
        return self._probe(self.terms.index(kl))

    def _probe(self, number: int) -> Array:
        return np.stack([batch.of_probes[number].numpy() for batch in self.batches], dtype=np.float64)


def _flat(figures: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in figures.items():
        keys = (key, f"{key}_low", f"{key}_high")
        flat |= dict(zip(keys, value, strict=True)) if isinstance(value, Bounds) else {key: value}
    return flat
