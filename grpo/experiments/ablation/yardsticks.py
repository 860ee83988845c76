"""The settings that make all arms' measurements the same."""

from collections.abc import Collection
from typing import Any

from grpo.config.schema import Config

EVAL_SAMPLES = 4
# These are valid only once `eval.samples` is set, so the configs below are read without them.
WAITING_FOR_SAMPLES: dict[str, Any] = {"eval.pass_at": [], "checkpoint.keep_best": None}


def yardsticks(config: Config, first: Config, given: Collection[str]) -> dict[str, Any]:
    """Overrides for an arm, in which the spec has set the keys `given`. `first` is the first arm's config."""
    settings: dict[str, Any] = {}
    for key in ("temperature", "max_new_tokens"):  # an evaluation would otherwise sample as its own arm does
        found = (getattr(section, key) for section in (config.eval, first.eval, first.rollout))
        settings[f"eval.{key}"] = next(value for value in found if value is not None)
    if any(c.rollout.most_kept for c in (config, first)):
        for key in ("top_p", "top_k"):
            own = getattr(config.eval, key)
            settings[f"eval.{key}"] = getattr(first, f"eval_{key}") if own is None else own
    if "samples" not in config.eval.model_fields_set and settings["eval.temperature"]:
        settings["eval.samples"] = EVAL_SAMPLES
    # A run's config.yaml, as a base, spells these two out. Only the spec itself can turn them off.
    if "eval.drift" not in given:
        settings["eval.drift"] = True
    if "algorithm.kl.measure" not in given and config.algorithm.kl.measure == "auto":
        settings["algorithm.kl.measure"] = "estimates"
    return settings
