"""What differs between a saved run and the one that is to resume it, and whether that alters the experiment."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any, Literal

from grpo.config.schema import Config
from grpo.runs.fingerprints import same_content
from grpo.runs.saved_config import comparable, flat

# These change no weight and no measurement.
FREE = (
    *("train.steps", "train.passes", "train.max_skipped_steps", "checkpoint.*", "recovery.*", "sync.*", "eval.every"),
    *("logging.*", "cluster.*", "profile"),
    *(f"rewards.?*.{key}" for key in ("start_timeout", "workers", "max_failure_rate", "retries", "secrets")),
    # Where things are. What they hold is compared by fingerprint.
    *("model.name", "model.reference", "model.trust_remote_code", "data.train.*.path", "data.eval.*.path"),
    *("model.revision", "model.adapter", "data.chat_template"),
)
# These are often mended between a failure and the resume, and may or may not change a reward.
UNKNOWN = tuple(f"rewards.?*.{key}" for key in ("timeout", "memory_gib", "request_timeout", "url", "headers.*"))
# These change rounding, or which samples are drawn, but not what is computed or what they are drawn from.
ROUNDING = (
    "learner.*",
    "rollout.engine_args.*",
    *(
        f"rollout.{key}"
        for key in ("engine", "workers", "tensor_parallel", "threads", "max_concurrent", "kv_cache_gib")
    ),
)
ROUNDING_FACTS = ("engine", "versions.*", "hardware.*")


Effect = Literal["none", "rounding", "unknown", "experiment"]


@dataclass(frozen=True)
class Change:
    key: str
    text: str
    effect: Effect


def changed_settings(before: Config, after: Config) -> list[Change]:
    effects: dict[Effect, tuple[str, ...]] = {"none": FREE, "unknown": UNKNOWN, "rounding": ROUNDING}
    return [
        Change(key, text, next((effect for effect, keys in effects.items() if _matches(key, keys)), "experiment"))
        for key, text in _differences(comparable(before), comparable(after))
    ]


def changed_facts(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    """Between two versions of run.json."""
    changes = []
    for key, text in _differences(before, after):
        if key.startswith("fingerprints."):
            key = key.removeprefix("fingerprints.")
            if same_content(*((facts.get("fingerprints") or {}).get(key) for facts in (before, after))):
                continue
            effect: Effect = "unknown" if key.startswith("rewards.") else "experiment"
            changes.append(Change(key, f"{key}: its content has changed", effect))
        elif key == "dtype" or _matches(key, ROUNDING_FACTS):
            changes.append(Change(key, text, "experiment" if key == "dtype" else "rounding"))
    return changes


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    old, new = dict(flat(before)), dict(flat(after))
    for key in old | new:
        if old.get(key) != new.get(key):
            yield key, f"{key}: {old.get(key)!r} in the run, {new.get(key)!r} now"


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    own_setting = key.startswith("rewards.") and key.split(".")[2] == "settings"
    return not own_setting and any(fnmatch(key, pattern) for pattern in patterns)
