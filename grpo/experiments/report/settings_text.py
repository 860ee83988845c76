"""Settings in words that may be published: with no secret, and no path of the machine that they ran on."""

import re
from collections.abc import Iterable
from typing import Any

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import CurriculumSettings
from grpo.config.keys import is_marked
from grpo.config.rollout import RolloutSettings
from grpo.config.schema import Config
from grpo.config.training import TrainSettings
from grpo.experiments.report.study import NOT_SUPERVISED, effective_settings, experiment_settings
from rewards.marks import Mark

# The texts under these keys are quoted. Any other may be a prompt, an address or a key, and is only said to differ.
_CHOICE = re.compile(r"(algorithm|train|lora|model|teacher)\..*|control|supervised\.schedule|eval\.pass_reward")
_IDENTITY = re.compile(
    r"(rewards\.\d+|(data\.\w+\.\d+\.)?environment|data\.\w+\.\d+|supervised\.data\.\d+)"
    r"\.(name|label|function|factory|agent|verifiers|tools|path|subset|split|weight)"
)
_USERS_CODE = re.compile(r"rewards\.|(.*\.)?environment\.")
# These have a place in the paragraph's sentences, or do not bear on training.
_TOLD = re.compile(
    r"algorithm\.(name|baseline|advantage|scale|pass_k|separate_rewards|whiten|surrogate|aggregation|random_prefix\..*)"
    r"|algorithm\.(thinning|kl\.(term|place|level|importance_weighted|beta|measure))"
    r"|train\.(steps|passes|prompts_per_step|learning_rate|schedule|warmup_steps)"
    r"|rollout\.(group_size|max_new_tokens|temperature)"
)


def last_name(place: str) -> str:
    """A local path or an address goes by its last name. An id on the hub stays whole."""
    if "://" in place:
        return re.split(r"[?#]", place)[0].rstrip("/").rpartition("/")[2].rpartition("@")[2]
    return place.rstrip("/").rpartition("/")[2] if place.startswith(("/", "~", "./", "../")) else place


def listed(items: Iterable[object]) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def further_settings(config: Config, supervised: bool) -> list[str]:
    """The settings of training that are not at their defaults, and that no sentence of the paragraph tells."""
    plain: dict[str, Any] = {"algorithm": AlgorithmSettings(), "train": TrainSettings(), "rollout": RolloutSettings()}
    plain_data = config.data.model_copy(update={"curriculum": CurriculumSettings()})
    defaults = experiment_settings(config.model_copy(update=plain | {"data": plain_data, "max_staleness": 0}))
    return [
        _setting(key, value)
        for key, value in effective_settings(config).items()
        if value != defaults.get(key)
        and not (_TOLD.fullmatch(key) or key.startswith("eval.") or is_marked(key, Mark.ROUNDING))
        and not (supervised and NOT_SUPERVISED.fullmatch(key))
    ]


def changed_settings(before: Config, after: Config, supervised: bool) -> list[str]:
    """What `after` has in place of `before`. A reward or an environment that it adds goes by its name and weight."""
    old, new = experiment_settings(before), experiment_settings(after)
    found = []
    for key in dict.fromkeys([*new, *old]):
        if old.get(key) == new.get(key) or (supervised and NOT_SUPERVISED.fullmatch(key)):
            continue
        if key not in new:
            section = _missing_section(key, new)
            found.append("no supervised training" if section == "supervised" else f"no {section}")
        elif key in old or not _USERS_CODE.match(key) or ".settings." in key or (_IDENTITY.fullmatch(key) and new[key]):
            found.append(_setting(key, new[key]))
    return list(dict.fromkeys(found))


def _missing_section(key: str, settings: dict[str, Any]) -> str:
    """The outermost part of the key under which the settings have nothing."""
    parts = key.split(".")
    sections = (".".join(parts[:n]) for n in range(1, len(parts)))
    return next((name for name in sections if not any(other.startswith(f"{name}.") for other in settings)), key)


def _setting(key: str, value: Any) -> str:
    if value is None or value in ("", []):
        return f"no {key}"
    values = value if isinstance(value, list) else [value]
    is_numeric = all(isinstance(each, int | float) for each in values)
    if not (is_numeric or _CHOICE.fullmatch(key) or _IDENTITY.fullmatch(key)):
        return f"its own {key}"
    return f"{key}={','.join(last_name(each) if isinstance(each, str) else str(each).lower() for each in values)}"
