"""The named algorithms, each as the settings in which it differs from GRPO."""

from typing import Any, Literal

PresetName = Literal[
    "grpo", "rloo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "dppo", "gdpo", "maxrl", "pass_at_k", "remax",
    "reinforce_plus_plus_baseline",
]  # fmt: skip

_NO_KL = {"kl": {"term": "none"}}
# DAPO's overlong penalty of 1 is for rewards of ±1. Rewards here are 0 or 1, so it is halved.
_DAPO_BATCH = {"aggregation": "token-mean", "dynamic_sampling": {"enabled": True}, "overlong": {"penalty": 0.5}}

# Each preset lists only its differences from the defaults, which are GRPO's. docs/algorithms.md gives the papers.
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
    "sapo": {"surrogate": "soft-gate", **_NO_KL},
    "dppo": {
        "scale": "none",
        "surrogate": "probability-mask",
        "clip": {"low": 0.15, "high": 0.15},
        "aggregation": "constant",
        **_NO_KL,
    },
    "gdpo": {"separate_rewards": True, "whiten": True, **_NO_KL},
    "maxrl": {"scale": "mean", "aggregation": "token-mean", **_NO_KL},
    "pass_at_k": {
        "baseline": "pass-at-k",
        "scale": "pass-at-k",
        "clip": {"high": 0.28},
        "aggregation": "token-mean",
        **_NO_KL,
    },
    "remax": {
        "baseline": "greedy",
        "scale": "none",
        "surrogate": "reinforce",
        "aggregation": "constant",
        "kl": {"term": "k1-in-reward"},
    },
    "reinforce_plus_plus_baseline": {
        "scale": "none",
        "whiten": True,
        "aggregation": "token-mean",
        "kl": {"term": "k2-as-loss"},
    },
}
# With one update on a batch, gspo and sapo are grpo without its KL term, cispo is dapo, and dppo is dr_grpo.
NEED_UPDATES, PRESET_UPDATES = ("gspo", "sapo", "cispo", "dppo"), 4


def with_defaults(defaults: Any, given: Any) -> Any:
    if isinstance(defaults, dict) and isinstance(given, dict):
        return defaults | {key: with_defaults(defaults.get(key), value) for key, value in given.items()}
    return given
