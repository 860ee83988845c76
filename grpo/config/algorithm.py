"""The `algorithm` section. Its settings are independent, and an algorithm's name is only a preset of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from grpo.config import Section
from grpo.config.plugins import Plugin, or_plugin
from grpo.config.presets import NEED_UPDATES, PRESETS, PresetName, with_defaults
from rewards.marks import Training

Baseline = Literal["group-mean", "leave-one-out", "greedy", "pass-at-k"]
SurrogateName = Literal["token-ratio", "sequence-ratio", "clipped-weight", "reinforce", "soft-gate", "probability-mask"]
Aggregation = Literal["sample-mean", "token-mean", "constant"]
Level = Literal["token", "sequence"]
Term = Literal[
    "none", "k1-in-reward", "k3-in-reward", "k1-as-loss", "k2-as-loss", "k3-as-loss", "exact-as-loss", "exact"
]


class KLSettings(Section):
    """The KL term: a penalty for moving away from the reference policy."""

    term: Training[Annotated[Term | Plugin, *or_plugin("algorithm.kl.term", Term)]] = "k3-as-loss"
    """Which estimator of the KL divergence is used, and whether it is added to the loss or subtracted from the reward.
    See [KL terms](kl.md). It may also be [an estimator of your own](algorithms.md#plug-ins), as `file.py:name`."""
    place: Training[Literal["loss", "reward"] | None] = None
    """Whether an estimator of your own is added to the loss, which is the default, or subtracted from the reward."""
    level: Training[Level | None] = None
    """Whether the KL is estimated for each token or for the whole sample. The default is `sequence` for an
    estimator in the reward, and `token` for the others and for `exact`."""
    importance_weighted: Training[bool] = False
    """Multiply `k2-as-loss` or `k3-as-loss` by the probability ratio π / π_old."""
    enters: Training[Literal["before-baseline", "after-scaling"] | None] = None
    """For a term in the reward: whether it is subtracted before the baseline is computed, or after the advantages are
    scaled. The default is [whichever keeps the meaning of β](kl.md#where-a-penalty-enters-the-reward)."""
    beta: Training[float] = Field(0.04, ge=0)
    """The coefficient β of the KL term, at the first step."""
    schedule: Training[Literal["constant", "linear", "cosine", "adaptive"]] = "constant"
    """How β changes from step to step."""
    final_beta: Training[float | None] = Field(None, ge=0)
    """The value of β at the last step, for the `linear` and `cosine` schedules."""
    target: Training[float | None] = Field(None, gt=0)
    """The value of the metric `kl/mean` that the `adaptive` schedule steers towards."""
    adapt_rate: Training[float] = Field(0.1, gt=0, le=1)
    """How fast the `adaptive` schedule moves. In one step, β changes by a fraction of at most 0.2 × this."""
    measure: Training[Literal["auto", "estimates", "exact"]] = "auto"
    """Which KL metrics are logged. `auto` logs what the term computes anyway. `estimates` loads a reference and logs
    the KL even with no term. `exact` also logs the KL over the whole vocabulary, in both directions."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.term == "k1-as-loss" and self.importance_weighted:
            raise ValueError(
                "algorithm.kl.importance_weighted would turn k1-as-loss into another term. Set it to false, "
                "or choose algorithm.kl.term=k2-as-loss"
            )
        if isinstance(self.term, Plugin) and self.importance_weighted:
            raise ValueError(
                "algorithm.kl.importance_weighted is for the built-in terms. Remove it: your own estimator can ask "
                "for `old`, and weight itself"
            )
        if self.place and self.term != "none" and self.in_reward != (self.place == "reward"):
            raise ValueError(
                f"algorithm.kl.place={self.place} contradicts {self.term}, which has a place of its own. Set it to null"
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
        if isinstance(self.term, Plugin):
            return self.place == "reward"
        return self.term in ("k1-in-reward", "k3-in-reward", "exact")

    @property
    def as_loss(self) -> bool:
        return self.term != "none" and not self.in_reward

    @property
    def by_sequence(self) -> bool:
        return self.level == "sequence" or (self.level is None and self.in_reward and not self.is_exact)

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
        place = f" in the {self.place or 'loss'}" if isinstance(self.term, Plugin) else ""
        return f"{self.term}{place} by {'sequence' if self.by_sequence else 'token'}{weighted}, beta {self.beta:g}"


class ClipSettings(Section):
    """Bounds on the probability ratio between the policy and the old policy."""

    low: Training[float] = Field(0.2, gt=0, le=1)
    """The ratio π / π_old is clipped below at 1 − `low`. With 1, there is no lower bound. For `probability-mask`,
    it is the most that a token's probability may fall."""
    high: Training[float] = Field(0.2, gt=0)
    """The ratio π / π_old is clipped above at 1 + `high`. For `probability-mask`, it is the most that a token's
    probability may rise."""
    dual: Training[float | None] = Field(None, gt=1)
    """The dual clip: where the advantage is negative, a ratio above this gives no gradient. It is off by default."""


class GateSettings(Section):
    """The temperatures τ of the `soft-gate` surrogate. With a higher one, the gradient fades sooner."""

    positive: Training[float] = Field(1.0, gt=0)
    """The gate's temperature for a token with a positive advantage."""
    negative: Training[float] = Field(1.05, gt=0)
    """The gate's temperature for a token with a negative advantage."""


class OldKLSettings(Section):
    """Limits on the KL divergence from the old policy. They have nothing to do with the reference."""

    penalty: Training[float | None] = Field(None, ge=0)
    """Replace the clip by a penalty of this coefficient times KL(π_old ‖ π), for each token."""
    limit: Training[float | None] = Field(None, gt=0)
    """Stop learning from a batch once a minibatch's KL(π_old ‖ π) per token is above this."""


class ReferenceSettings(Section):
    """Moving the reference towards the policy during training."""

    refresh_every: Training[int | None] = Field(None, ge=1)
    """Move the reference towards the policy after this many steps, repeatedly. By default it never moves."""
    mix: Training[float] = Field(1.0, gt=0, le=1)
    """How far the reference moves each time. With 1 it becomes a copy of the policy, and with less a moving average."""


class MismatchSettings(Section):
    """Importance weights π_old / π_sampler, for stale samples or an engine whose arithmetic differs."""

    correction: Training[Literal["none", "truncate", "mask"]] = "none"
    """Weight the loss by π_old / π_sampler, to correct for a sampler that differs from the learner. A weight outside
    the bounds is clamped by `truncate`, and set to 0 by `mask`. With `max_staleness`, the default is `truncate`."""
    level: Training[Level] = "token"
    """Whether each token has its own importance weight, or the whole sample has their product."""
    min_weight: Training[float] = Field(0.0, ge=0, lt=1)
    """The lower bound on an importance weight."""
    max_weight: Training[float] = Field(2.0, gt=1)
    """The upper bound on an importance weight."""


class DynamicSamplingSettings(Section):
    """Replacing groups whose rewards are all equal, as they give no gradient."""

    enabled: Training[bool] = False
    """Replace each group whose advantages are all zero, as with equal rewards, by a group for a new prompt."""
    max_retries: Training[int] = Field(3, ge=1)
    """The most rounds of replacement in one step. Groups whose advantages are still all zero are then kept."""


class OverlongSettings(Section):
    """How to treat samples that come near the token limit."""

    penalty: Training[float] = Field(0.0, ge=0)
    """What is subtracted from the reward of a sample that is `rollout.max_new_tokens` long."""
    fraction: Training[float] = Field(0.2, gt=0, le=1)
    """The penalty rises from 0 to its full size over this last fraction of `rollout.max_new_tokens`."""
    mask_truncated: Training[bool] = False
    """Leave a sample that was cut off at the token limit out of the loss and out of its group's baseline."""


class RandomPrefixSettings(Section):
    """Learning from [a random prefix](algorithms.md#random-prefixes) of each sample, which saves the learner time."""

    min_tokens: Training[int | None] = Field(None, ge=1, le=2**30)
    """Cut each sample at a random length of at least this many tokens, and weight the kept tokens so that the expected
    gradient stays the same. With `null`, the learner reads whole samples."""


class AlgorithmSettings(Section):
    """The training objective. The defaults are those of the `grpo` preset. See [algorithms](algorithms.md)."""

    name: Training[PresetName] = "grpo"
    """A preset for the settings below. Any setting that you give yourself overrides the preset's."""
    baseline: Training[Baseline] = "group-mean"
    """What is subtracted from a sample's reward to give its advantage: the mean reward of its group, the mean of the
    group's other samples, or the reward of a greedy sample. `pass-at-k` credits a sample for the best of `pass_k`."""
    pass_k: Training[int] = Field(4, ge=1)
    """The k of the `pass-at-k` baseline and scale. It must be below `rollout.group_size`."""
    advantage: Training[Annotated[Plugin | None, *or_plugin("algorithm.advantage", None)]] = None
    """[A function of your own](algorithms.md#plug-ins) from a group's rewards to its advantages, as `file.py:name`. It
    replaces `baseline`, and makes `none` the default of `scale`."""
    scale: Training[Literal["group", "batch", "mean", "pass-at-k", "none"]] = "group"
    """Divide the advantages by the standard deviation of the group's rewards, of the whole batch's, by the group's
    mean reward, by the deviation of its best of `pass_k`, or by nothing."""
    separate_rewards: Training[bool] = False
    """Apply the baseline and the scale to each reward apart, and add up the weighted results."""
    whiten: Training[bool] = False
    """At the end, shift and scale the whole batch's advantages to a mean of 0 and a standard deviation of 1."""
    surrogate: Training[Annotated[SurrogateName | Plugin, *or_plugin("algorithm.surrogate", SurrogateName)]] = (
        "token-ratio"
    )
    """The loss that is made from the advantages. The choices are, in order, those of PPO, GSPO, CISPO, REINFORCE,
    SAPO and DPPO. It may also be [a function of your own](algorithms.md#plug-ins), as `file.py:name`."""
    aggregation: Training[Aggregation] = "sample-mean"
    """How the tokens' losses are averaged. `sample-mean` averages within each sample and then over the samples.
    `token-mean` averages over all tokens. `constant` divides their sum by samples × `rollout.max_new_tokens`."""
    entropy_bonus: Training[float] = Field(0.0, ge=0)
    """The policy's entropy at each token, times this, is subtracted from that token's loss."""
    thinning: Training[bool] = True
    """Train on only [a weighted share](algorithms.md#thinning) of the groups whose advantages are all zero, and which
    so carry only the KL term's gradient. It saves time, and the expected gradient stays the same."""
    clip: ClipSettings = Field(default_factory=ClipSettings)
    gate: GateSettings = Field(default_factory=GateSettings)
    old_kl: OldKLSettings = Field(default_factory=OldKLSettings)
    kl: KLSettings = Field(default_factory=KLSettings)
    reference: ReferenceSettings = Field(default_factory=ReferenceSettings)
    mismatch: MismatchSettings = Field(default_factory=MismatchSettings)
    dynamic_sampling: DynamicSamplingSettings = Field(default_factory=DynamicSamplingSettings)
    overlong: OverlongSettings = Field(default_factory=OverlongSettings)
    random_prefix: RandomPrefixSettings = Field(default_factory=RandomPrefixSettings)

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("advantage") is not None:
            given = {"scale": "none"} | given
        if isinstance(given, dict) and isinstance(given.get("name"), str):
            return with_defaults(PRESETS.get(given["name"], {}), given)
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.clip.dual is not None and self.old_kl.penalty is not None:
            raise ValueError("algorithm.old_kl.penalty replaces the clip, algorithm.clip.dual included. Remove one")
        if self.clip.dual is not None and isinstance(self.surrogate, str) and not self.surrogate.endswith("-ratio"):
            raise ValueError(
                f"algorithm.clip.dual bounds a ratio, and algorithm.surrogate={self.surrogate} has none. Remove it"
            )
        for key in ("whiten", "separate_rewards"):
            if getattr(self, key) and self.kl_before_baseline:
                raise ValueError(
                    f"algorithm.{key} cannot take a KL penalty that enters before the baseline. Set "
                    "algorithm.kl.enters=after-scaling, or choose a term in the loss"
                )
        if self.separate_rewards and self.baseline == "greedy":
            raise ValueError("algorithm.separate_rewards needs a baseline from the group itself, which greedy is not")
        if self.reference.mix != 1 and self.reference.refresh_every is None:
            raise ValueError("algorithm.reference.mix needs algorithm.reference.refresh_every. Set that, to 1 say")
        return self

    @model_validator(mode="after")
    def _prefixes_suffice(self) -> Self:
        """The estimate is unbiased only if no token's loss depends on a later token."""
        reads_whole_samples = {
            f"surrogate={self.surrogate}": self.surrogate == "sequence-ratio" or isinstance(self.surrogate, Plugin),
            f"kl.term={self.kl.term}": self.kl.in_reward or isinstance(self.kl.term, Plugin),
            "kl.level=sequence": self.kl.as_loss and self.kl.by_sequence,
            "mismatch.level=sequence": self.mismatch.level == "sequence",
        }
        for setting, does in reads_whole_samples.items():
            if does and self.random_prefix.min_tokens:
                raise ValueError(
                    f"algorithm.random_prefix would bias the gradient, as algorithm.{setting} can read a sample's "
                    "later tokens. Set algorithm.random_prefix.min_tokens to null, or change that setting"
                )
        return self

    @model_serializer(mode="wrap")
    def _with_order(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """In a saved config, an `enters` of null stands for `before-baseline`, so the other order is spelled out."""
        dumped = dump(self)
        if "kl" in dumped and self.kl.in_reward and not (self.kl.is_exact or self.kl_before_baseline):
            dumped["kl"]["enters"] = "after-scaling"
        return dumped

    @property
    def kl_before_baseline(self) -> bool:
        """Whether a penalty is subtracted from the reward before the baseline and the scale are computed."""
        return self.kl.in_reward and (self.kl.enters or self.usual_order) == "before-baseline"

    @property
    def usual_order(self) -> str:
        """A baseline takes noise out of a penalty, but only these leave it as strong as a term in the loss is."""
        is_unbiased = self.baseline in ("leave-one-out", "greedy") and not self.advantage
        is_unscaled = self.scale == "none" and not (self.whiten or self.separate_rewards)
        return "before-baseline" if is_unbiased and is_unscaled and not self.kl.is_exact else "after-scaling"

    @property
    def has_further_term(self) -> bool:
        """Whether the loss has a term beside the advantages' and the KL term. A user's surrogate may hold one."""
        return bool(self.entropy_bonus or self.old_kl.penalty or isinstance(self.surrogate, Plugin))

    @property
    def can_thin(self) -> bool:
        """Whether the sampler's and the reference's log-probs tell how large a group's gradient is."""
        is_rescaled = self.kl_before_baseline and (self.scale != "none" or self.advantage)
        needs_the_policy = self.kl.needs_full_vocabulary or self.has_further_term or self.old_kl.limit
        return self.kl.term != "none" and not (is_rescaled or needs_the_policy)

    def thins(self, with_teacher: bool) -> bool:
        """A teacher's gradient is in every group, and is no mere penalty."""
        return self.thinning and self.can_thin and not with_teacher

    @property
    def needs_updates(self) -> bool:
        return self.name in NEED_UPDATES

    @property
    def plugins(self) -> list[Plugin]:
        return [part for part in (self.advantage, self.surrogate, self.kl.term) if isinstance(part, Plugin)]

    @property
    def needs_peers(self) -> bool:
        """Whether a sample that is alone in its group is known to get an advantage of zero."""
        return self.advantage is None and self.baseline != "greedy"

    @property
    def needs_greedy_sample(self) -> bool:
        return self.baseline == "greedy" and (self.advantage is None or self.advantage.asks_for("greedy"))

    @property
    def follows_reward_differences(self) -> bool:
        """Whether the advantages are known to be zero exactly where a group's rewards are all equal."""
        return self.needs_peers and self.baseline != "pass-at-k" and not self.separate_rewards

    def summary(self) -> str:
        """Spells out the objective, as the preset's name is misleading once a setting is overridden."""
        advantage = f"advantage {self.advantage}" if self.advantage else f"{self.baseline} baseline"
        k = f" with k = {self.pass_k}" * ("pass-at-k" in (self.baseline, self.scale))
        more = ", each reward apart" * self.separate_rewards + ", whitened" * self.whiten
        parts = f"{advantage}, scale {self.scale}{k}{more}, {self.surrogate}, {self.aggregation} aggregation"
        parts += f", random prefixes from {n} tokens" if (n := self.random_prefix.min_tokens) else ""
        return f"{self.name} ({parts}), {self.kl.summary()}"
