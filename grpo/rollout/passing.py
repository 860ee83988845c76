"""Whether a sample passes, which is what pass@k, `pass_rate` and the curriculum count."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from grpo.config.sections import EvalSettings
from grpo.data.layout import TableLayout
from grpo.episodes.rollout import Rollout
from grpo.intervals import mean_rate
from grpo.rollout.groups import Group
from grpo.types import UNSCORED, Metrics


class Count(NamedTuple):
    passed: int
    judged: int

    @property
    def rate(self) -> float | None:
        return self.passed / self.judged if self.judged else None


def pass_labels(settings: EvalSettings, layout: TableLayout) -> tuple[str, ...]:
    """The rewards that decide for that table's prompts. There may be none."""
    return (settings.pass_reward,) if settings.pass_reward in layout.rewards else layout.verifiers.labels


def count_passes(settings: EvalSettings, layout: TableLayout, rollouts: Iterable[Rollout]) -> Count:
    labels = pass_labels(settings, layout)
    verdicts = [
        _passes(rollout, labels, layout.verifiers.required, settings.pass_threshold) for rollout in rollouts if labels
    ]
    return Count(verdicts.count(True), len(verdicts) - verdicts.count(None))


def _passes(rollout: Rollout, labels: Sequence[str], required: Sequence[str], threshold: float) -> bool | None:
    """None if a reward gave no verdict for a cause outside the sample. Any other lack of a score is no pass."""
    score = rollout.score
    if not score.excused.isdisjoint(labels):
        return None
    if rollout.finish_reason == "failed" or score.failures.keys() & labels:
        return False
    if any(score.parts[label] is None for label in labels if label in required):
        return False
    values = [value for label in labels if (value := score.parts[label]) is not None]
    return bool(values) and min(values) >= threshold


def pass_rates(settings: EvalSettings, groups: Sequence[Group]) -> list[float | None]:
    return [count_passes(settings, group.prompt.problem.layout, group.rollouts).rate for group in groups]


def pass_metrics(settings: EvalSettings, groups: Sequence[Group]) -> Metrics:
    """pass@k is the mean over the prompts that have k judged samples. pass@1 has an interval."""
    decided = [group for group in groups if pass_labels(settings, group.prompt.problem.layout)]
    if not (counts := [count_passes(settings, group.prompt.problem.layout, group.rollouts) for group in decided]):
        return {}
    metrics: Metrics = {}
    for k in sorted({1, *settings.pass_at, settings.samples}):
        chances = [pass_at_k(judged, passed, k) for passed, judged in counts if judged >= k]
        metrics[f"pass@{k}"] = fmean(chances) if chances else None
        if k == 1:
            found = mean_rate(chances) if chances else None
            metrics |= {"pass@1/low": found and found.low, "pass@1/high": found and found.high}
    return metrics | {UNSCORED: sum(settings.samples - count.judged for count in counts)}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass. It is unbiased for pass@k."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
