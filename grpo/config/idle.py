"""The settings that have no effect, given the others. A run notes them, and an ablation will not compare them."""

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import ARITHMETIC
from grpo.config.plugins import Plugin
from grpo.config.schema import Config

_OF_A_TERM = ("beta", "level", "place", "importance_weighted", "enters", "schedule", "final_beta", "target")


def idle_in_objective(settings: AlgorithmSettings, updates: int) -> dict[str, str]:
    """Maps keys and sections of `algorithm` to the reason why they do nothing with that many updates on a batch."""
    if any(plugin.asks_for("settings") for plugin in settings.plugins):  # it may read any of them
        return {}
    kl, surrogate, is_own = settings.kl, settings.surrogate, isinstance(settings.surrogate, Plugin)
    at_ratio_one = "with one update a batch, where every ratio is 1. Raise train.minibatches or train.epochs"
    ignores_sampler = updates == 1 and not is_own and surrogate != "probability-mask"
    rules: list[tuple[object, tuple[str, ...], str]] = [
        (kl.term == "none", tuple(f"kl.{key}" for key in _OF_A_TERM), "without a term. Set algorithm.kl.term"),
        (kl.term not in ("k2-as-loss", "k3-as-loss"), ("kl.importance_weighted",), "for this term"),
        (not kl.in_reward, ("kl.enters",), "for a term that is not in the reward"),
        (kl.schedule != "adaptive", ("kl.adapt_rate",), "without algorithm.kl.schedule=adaptive"),
        (not kl.needs_reference, ("reference",), "without a reference"),
        (is_own, ("clip",), "for a surrogate that does not ask for `settings`"),
        (surrogate in ("reinforce", "soft-gate"), ("clip",), f"for {surrogate}"),
        (settings.old_kl.penalty is not None, ("clip",), "beside algorithm.old_kl.penalty"),
        (surrogate != "soft-gate", ("gate",), "without algorithm.surrogate=soft-gate"),
        (ignores_sampler, ("surrogate", "clip", "gate"), at_ratio_one),
        (updates == 1 and surrogate != "probability-mask", ("old_kl",), at_ratio_one),
        (updates == 1 and kl.term == "k2-as-loss", ("kl.importance_weighted",), at_ratio_one),
        (settings.advantage and not settings.advantage.asks_for("greedy"), ("baseline",), "beside algorithm.advantage"),
        (
            "pass-at-k" not in (settings.advantage or settings.baseline, settings.scale),
            ("pass_k",),
            "without pass-at-k",
        ),
        (settings.mismatch.correction == "none", ("mismatch",), "without algorithm.mismatch.correction"),
        (not settings.dynamic_sampling.enabled, ("dynamic_sampling.max_retries",), "without dynamic sampling"),
        (not settings.can_thin, ("thinning",), "for this objective. See docs/algorithms.md"),
        (not settings.overlong.penalty, ("overlong.fraction",), "without algorithm.overlong.penalty"),
    ]
    return {key: reason for applies, keys, reason in reversed(rules) if applies for key in keys}


def idle_settings(config: Config) -> dict[str, str]:
    """The same for a whole config, and also what changes only a run's name for its objective or what it logs."""
    algorithm, data = config.algorithm, config.data
    kl, sources = algorithm.kl, data.sources(False) + data.sources(True)
    has_no_pull = kl.term == "none" or not (kl.beta or kl.final_beta)
    of_a_term = ("algorithm.reference", "algorithm.thinning", *(f"algorithm.kl.{key}" for key in ("term", *_OF_A_TERM)))
    rules: list[tuple[object, tuple[str, ...], str]] = [
        (True, ("algorithm.name",), "by itself, as it only names a preset of other settings"),
        (
            has_no_pull and not isinstance(algorithm.surrogate, Plugin),
            of_a_term,
            "without both a KL term and a β above 0",
        ),
        (config.teacher, ("algorithm.thinning",), "with a teacher"),
        (config.train.schedule == "constant", ("train.final_rate_fraction",), "with train.schedule=constant"),
        (not (config.lora.rank or config.model.adapter), ("lora.alpha",), "without lora.rank"),
        (config.model.dtype == "float32", ("model.float32_head",), "with model.dtype=float32"),
        (data.curriculum.retire_above is None, ("data.curriculum",), "without data.curriculum.retire_above"),
        (
            config.supervised and not config.supervised.steps,
            ("supervised.learning_rate", "supervised.schedule"),
            "with supervised.steps=0",
        ),
        (all(source.path != ARITHMETIC for source in sources), ("data.arithmetic",), "for other data"),
    ]
    found = {key: reason for applies, keys, reason in rules if applies for key in keys}
    if algorithm.plugins:  # only loading them would tell what they read, and a report must run no code of a run's
        return found
    return found | {f"algorithm.{key}": why for key, why in idle_in_objective(algorithm, config.train.updates).items()}
