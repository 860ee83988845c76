"""Warnings about a run that goes on, but is unlikely to end well."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

History = Sequence[Mapping[str, Any]]  # each step's metrics so far

PATIENCE = 3  # steps


def _lasting(history: History, shows: Callable[[Mapping[str, Any]], bool]) -> bool:
    return len(history) >= PATIENCE and all(map(shows, history[-PATIENCE:]))


def equal_rewards(history: History) -> str | None:
    if not _lasting(history, lambda step: step["groups/equal_fraction"] == 1):
        return None
    return (
        f"in every group all rewards have been equal for {PATIENCE} steps, so the rewards teach nothing. Read the "
        "completions in samples/. If all fail, use easier problems or raise rollout.group_size; if all pass, "
        "use harder ones."
    )


def all_truncated(history: History) -> str | None:
    if history[-1]["truncated/fraction"] < 1:
        return None
    return (
        "every sample ran into the token limit. Raise rollout.max_new_tokens, or, if the model ends its answers "
        "with a token that it does not declare, name that in rollout.stop_tokens."
    )


def kl_spike(history: History) -> str | None:
    *earlier, now = [step.get("kl/mean") or 0.0 for step in history[-11:]]
    if len(earlier) < 5 or now < max(10 * median(earlier), 0.1):
        return None
    return (
        f"kl/mean jumped to {now:.3g} from about {median(earlier):.3g}. If it stays there, lower "
        "train.learning_rate or raise algorithm.kl.beta. If kl/k1 did not jump too, a few rare tokens did it, "
        "and algorithm.kl.term=k1-in-reward is far less moved by those."
    )


def entropy_collapse(history: History) -> str | None:
    start = history[0]["entropy"] or 0.0
    if not _lasting(history, lambda step: step["entropy"] is not None and step["entropy"] < min(start / 10, 0.05)):
        return None
    return (
        f"entropy has fallen to {history[-1]['entropy']:.2g} from {start:.2g}, so the policy hardly explores. Unless "
        "the task is solved, lower train.learning_rate, or raise algorithm.entropy_bonus or algorithm.kl.beta."
    )


def skipped(history: History) -> str | None:
    if not history[-1].get("skipped"):
        return None
    return f"at step {history[-1]['step']} the loss or the gradient was not finite, so that update was skipped."


SYMPTOMS = (skipped, equal_rewards, all_truncated, kl_spike, entropy_collapse)


class Health:
    def __init__(self) -> None:
        self.showing: set[Callable[[History], str | None]] = set()

    def warnings(self, history: History) -> list[str]:
        """A warning is given when its symptom appears, and not again while that lasts."""
        advice = {symptom: text for symptom in SYMPTOMS if (text := symptom(history))}
        new = [text for symptom, text in advice.items() if symptom not in self.showing]
        self.showing = set(advice)
        return new
