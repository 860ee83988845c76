"""MERGED: The `algorithm` section of a config. Its settings are independent; a name is only a preset of them.

Named algorithms. Each is only its differences from the settings' defaults, which are GRPO's.

docs/algorithms.md gives the papers.

The `algorithm.kl` section: the penalty for leaving the reference policy.
"""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from grpo.config import Section

Level = Literal["token", "sequence"]
Term = Literal[
    "none", "k1-in-reward", "k3-in-reward", "k1-as-loss", "k2-as-loss", "k3-as-loss", "exact-as-loss", "exact"
]


class KLSettings(Section):
    """The penalty for leaving the reference policy."""

    term: Term = Field("k3-as-loss", description="The estimator and its place. See [KL terms](kl.md).")
    level: Level | None = Field(
        None, description="By default, `sequence` for the two `-in-reward` terms and `token` for the others."
    )
    importance_weighted: bool = Field(False, description="Multiply `k2-as-loss` or `k3-as-loss` by π / π_old.")
    enters: Literal["before-baseline", "after-scaling"] | None = Field(
        None,
        description="Where a penalty in the reward is subtracted. By default before the baseline, but after the "
        "scaling for `exact`.",
    )
    beta: float = Field(0.04, ge=0, description="The term's coefficient, β, at the first step.")
    schedule: Literal["constant", "linear", "cosine", "adaptive"] = Field(
        "constant", description="How β changes between steps."
    )
    final_beta: float | None = Field(None, ge=0, description="`linear` and `cosine`: β at the last step.")
    target: float | None = Field(None, gt=0, description="`adaptive`: the `kl/mean` to steer towards.")
    adapt_rate: float = Field(0.1, gt=0, le=1, description="`adaptive`: β changes by at most a fifth of this a step.")
    measure: Literal["auto", "estimates", "exact"] = Field(
        "auto",
        description="`estimates` loads a reference and logs the KL even with no term. `exact` also logs the "
        "full-vocabulary KL in both directions. `auto` logs what the term computes anyway.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.term == "k1-as-loss" and self.importance_weighted:
            raise ValueError(
                "algorithm.kl.importance_weighted would turn k1-as-loss into another term. Set it to false, "
                "or choose algorithm.kl.term=k2-as-loss"
            )
        if self.is_exact and self.level == "sequence":
            raise ValueError(f"algorithm.kl.level must be token for {self.term}, which is computed at each prefix")
        for key, schedules in (("final_beta", ("linear", "cosine")), ("target", ("adaptive",))):
            if self.schedule in schedules and getattr(self, key) is None:
                raise ValueError(f"algorithm.kl.schedule={self.schedule} needs algorithm.kl.{key}. Give it a value")
            if self.schedule not in schedules and getattr(self, key) is not None:
                raise ValueError(
                    f"algorithm.kl.{key} has no effect with algorithm.kl.schedule={self.schedule}. "
                    f"Choose {' or '.join(schedules)}, or set it to null"
                )
        if self.schedule == "adaptive" and self.beta == 0:
            raise ValueError("algorithm.kl.beta must start above 0, as algorithm.kl.schedule=adaptive multiplies it")
        return self

    @property
    def is_exact(self) -> bool:
        return self.term in ("exact", "exact-as-loss")

    @property
    def in_reward(self) -> bool:
        return self.term in ("k1-in-reward", "k3-in-reward", "exact")

    @property
    def by_sequence(self) -> bool:
        return self.level == "sequence" or (self.level is None and self.term.endswith("-in-reward"))

    @property
    def before_baseline(self) -> bool:
        """Whether there is a penalty in the reward that the baseline and the scaling see."""
        return self.in_reward and (self.enters == "before-baseline" or (self.enters is None and self.term != "exact"))

    @property
    def needs_reference(self) -> bool:
        return self.term != "none" or self.measure != "auto"

    @property
    def needs_full_vocabulary(self) -> bool:
        return self.is_exact or self.measure == "exact"

    def summary(self) -> str:
        if self.term == "none":
            return "no KL term"
        weighted = ", importance-weighted" if self.importance_weighted else ""
        return f"{self.term} by {'sequence' if self.by_sequence else 'token'}{weighted}, beta {self.beta:g}"


_NO_KL = {"kl": {"term": "none"}}
# The paper's penalty of 1 is on rewards of ±1. Ours are 0 or 1, half as far apart.
_DAPO_BATCH = {"aggregation": "token-mean", "dynamic_sampling": {"enabled": True}, "overlong": {"penalty": 0.5}}

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "rloo": {
        "baseline": "leave-one-out",
        "scale": "none",
        "surrogate": "reinforce",
        "aggregation": "constant",
        "kl": {"term": "k1-in-reward"},
    },
    "dr_grpo": {"scale": "none", "aggregation": "constant", **_NO_KL},
    "dapo": {"clip": {"high": 0.28}, **_DAPO_BATCH, **_NO_KL},
    "gspo": {"surrogate": "sequence-ratio", "clip": {"low": 3e-4, "high": 4e-4}, **_NO_KL},
    "cispo": {"surrogate": "clipped-weight", "clip": {"low": 1.0, "high": 4.0}, **_DAPO_BATCH, **_NO_KL},
}


def with_preset(given: dict[str, Any]) -> dict[str, Any]:
    return _merge(PRESETS.get(given["name"], {}), given)


def _merge(preset: Any, given: Any) -> Any:
    if isinstance(preset, dict) and isinstance(given, dict):
        return preset | {key: _merge(preset.get(key), value) for key, value in given.items()}
    return given


Baseline = Literal["group-mean", "leave-one-out"]
Aggregation = Literal["sample-mean", "token-mean", "constant"]


class ClipSettings(Section):
    """Bounds on the ratio to the old policy."""

    low: float = Field(0.2, gt=0, le=1, description="The ratio is clipped below at 1 − low. 1 is no bound.")
    high: float = Field(0.2, gt=0, description="The ratio is clipped above at 1 + high.")
    dual: float | None = Field(None, gt=1, description="For negative advantages, a ratio above this has no gradient.")


class OldKLSettings(Section):
    """Limits on the KL to the old policy. They have nothing to do with the reference."""

    penalty: float | None = Field(None, ge=0, description="Replaces the clip by this times KL(old ‖ π) for each token.")
    limit: float | None = Field(
        None, gt=0, description="Ends a batch's updates when a minibatch's KL(old ‖ π) for each token is above this."
    )


class ReferenceSettings(Section):
    """Moving the reference towards the policy."""

    refresh_every: int | None = Field(None, ge=1, description="Steps between refreshes. By default it stays frozen.")
    mix: float = Field(1.0, gt=0, le=1, description="The policy's share in a refresh. Below 1 is a moving average.")


class MismatchSettings(Section):
    """Importance weights π_old / π_sampler, for stale samples, or an engine whose arithmetic differs."""

    correction: Literal["none", "truncate", "mask"] = Field(
        "none",
        description="A weight outside the bounds is cut to them, or set to 0. With `max_staleness`, the default is "
        "`truncate`.",
    )
    level: Level = Field("token", description="A weight for each token, or their product for the whole sample.")
    min_weight: float = Field(0.0, ge=0, lt=1, description="The lower bound.")
    max_weight: float = Field(2.0, gt=1, description="The upper bound.")


class DynamicSamplingSettings(Section):
    """Replacing groups that teach nothing."""

    enabled: bool = Field(False, description="Replace each group whose rewards are all equal by a new prompt's.")
    max_retries: int = Field(3, ge=1, description="Rounds of replacement in a step. Groups still equal are kept.")


class OverlongSettings(Section):
    """Samples near the token limit."""

    penalty: float = Field(0.0, ge=0, description="Taken from the reward of a sample of `rollout.max_new_tokens`.")
    fraction: float = Field(0.2, gt=0, le=1, description="The last share of the limit, over which it rises from 0.")
    mask_truncated: bool = Field(False, description="Treat a sample that ran into the limit as unscored.")


class AlgorithmSettings(Section):
    """The objective. The defaults shown are those of the `grpo` preset. See [algorithms](algorithms.md)."""

    name: Literal["grpo", "rloo", "dr_grpo", "dapo", "gspo", "cispo"] = Field(
        "grpo", description="A preset of the settings below. One that you give overrides it."
    )
    baseline: Baseline = Field("group-mean", description="What is subtracted from a sample's reward.")
    scale: Literal["group", "batch", "none"] = Field(
        "group", description="Divide advantages by the standard deviation of these rewards."
    )
    surrogate: Literal["token-ratio", "sequence-ratio", "clipped-weight", "reinforce"] = Field(
        "token-ratio", description="How an advantage becomes a loss: as in PPO, GSPO, CISPO or REINFORCE."
    )
    aggregation: Aggregation = Field(
        "sample-mean",
        description="How token losses become one: the mean of each sample's mean, the mean of all tokens, "
        "or their sum over samples × `rollout.max_new_tokens`.",
    )
    entropy_bonus: float = Field(0.0, ge=0, description="Times each position's entropy, taken from its loss.")
    clip: ClipSettings = Field(default_factory=ClipSettings)
    old_kl: OldKLSettings = Field(default_factory=OldKLSettings)
    kl: KLSettings = Field(default_factory=KLSettings)
    reference: ReferenceSettings = Field(default_factory=ReferenceSettings)
    mismatch: MismatchSettings = Field(default_factory=MismatchSettings)
    dynamic_sampling: DynamicSamplingSettings = Field(default_factory=DynamicSamplingSettings)
    overlong: OverlongSettings = Field(default_factory=OverlongSettings)

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        return with_preset(given) if isinstance(given, dict) and isinstance(given.get("name"), str) else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.clip.dual is not None and self.old_kl.penalty is not None:
            raise ValueError("algorithm.old_kl.penalty replaces the clip, algorithm.clip.dual included. Remove one")
        if self.clip.dual is not None and not self.surrogate.endswith("-ratio"):
            raise ValueError(
                f"algorithm.clip.dual bounds a ratio, and algorithm.surrogate={self.surrogate} has none. Remove it"
            )
        if self.reference.mix != 1 and self.reference.refresh_every is None:
            raise ValueError("algorithm.reference.mix needs algorithm.reference.refresh_every. Set that, to 1 say")
        return self

    def summary(self) -> str:
        """What is really optimised, which after overrides the preset's name alone does not say."""
        parts = f"{self.baseline} baseline, scale {self.scale}, {self.surrogate}, {self.aggregation} aggregation"
        return f"{self.name} ({parts}), {self.kl.summary()}"
