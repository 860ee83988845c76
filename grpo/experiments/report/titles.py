"""Which of the logged figures a report shows, and under what titles."""

import re
from collections.abc import Sequence

from grpo.experiments.report.study import BLIND_REWARD, Run
from grpo.runs.logs import key_in, split_key

HELD_OUT = {
    "reward/mean": "reward",
    "kl/per_token": "KL per token",
    "kl/per_sequence": "KL per sequence",
    "entropy": "entropy",
    "diversity": "diversity",
    "length/mean": "length",
    "truncated/fraction": "share truncated",
}
TRAINING = {
    "kl/mean": "KL per token (k3)",
    "entropy": "entropy",
    "length/mean": "length",
    "truncated/fraction": "share truncated",
    "groups/equal_fraction": "share of equal groups",
    "clip/fraction": "clip share",
    "grad_norm": "gradient norm",
}
# What stands in for the evaluation of a run that has no held-out prompts, besides the rewards.
STAND_INS = ("kl/mean", "entropy", "length/mean", "truncated/fraction")
Titles = dict[str, str]  # by the key in the logs


def held_out_titles(runs: Sequence[Run]) -> dict[str | None, Titles]:
    """For all evaluation sets together, and then for each."""
    found = list(dict.fromkeys(key for run in runs for row in run.evaluations for key in row))
    passes = sorted((key for key in found if key.startswith("pass@")), key=lambda key: int(key[5:]))
    parts = _reward_parts(found)
    titles = {"reward/mean": "reward"} | {key: key for key in passes} | (parts if len(parts) > 1 else {}) | HELD_OUT
    return _by_source(titles, found)


def training_titles(runs: Sequence[Run]) -> dict[str | None, Titles]:
    """For all training sources together, and then for each. A control has the real rewards only as parts."""
    found = list(dict.fromkeys(key for run in runs for row in run.metrics for key in row))
    parts = _reward_parts(found)
    if any(run.control for run in runs):
        parts[BLIND_REWARD] = "blind reward (controls only)"
    titles = {"reward/mean": "reward"} | (parts if len(parts) > 1 else {}) | TRAINING
    return _by_source(titles, found)


def summary_titles(runs: Sequence[Run]) -> dict[str | None, Titles]:
    """Figures from training samples stand in only if a run has no held-out prompts."""
    titles = held_out_titles(runs)
    if any(run.metrics and not run.evaluations for run in runs):
        titles[None] |= {
            f"train/{key}": f"training {title}"
            for key, title in training_titles(runs)[None].items()
            if key in STAND_INS or key.startswith("reward/")
        }
    return titles


def _reward_parts(keys: Sequence[str]) -> Titles:
    labels = [found[1] for key in keys if (found := re.fullmatch(r"reward/([^/]+)", key))]
    return {f"reward/{label}": f"{label} reward" for label in labels if label not in ("mean", "std")}


def _by_source(titles: Titles, found: Sequence[str]) -> dict[str | None, Titles]:
    logged = set(found)
    return {
        source: {key_in(source, key): title for key, title in titles.items() if key_in(source, key) in logged}
        for source in dict.fromkeys([None, *(split_key(key)[0] for key in found)])
    }
