"""Held-out evaluation."""

import math
from statistics import fmean

from grpo.config.schema import EvalSettings
from grpo.plan import Plan
from grpo.rollouts import Group, describe, draw, score
from rollout_workers.pool import Pool


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass. Unbiased for pass@k."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def run_evaluation(plan: Plan, pool: Pool, steps_done: int) -> tuple[dict[str, float | None], list[Group]]:
    settings, prompts = plan.config.eval, [prompt for share in plan.held_out for prompt in share.prompts]
    # Every evaluation of a run has the same seeds, so a change in the result is a change in the policy.
    stream = (plan.config.train.seed, "eval")
    groups = score(plan, prompts, draw(pool, prompts, plan.eval_sampling, *stream), steps_done, *stream)
    counts = [_passes(settings, group) for group in groups]
    metrics: dict[str, float | None] = {
        f"pass@{k}": fmean(pass_at_k(settings.samples, count, k) for count in counts)
        for k in sorted({1, *settings.pass_at, settings.samples})
    }
    for source in [share.source.title for share in plan.held_out if len(plan.held_out) > 1]:
        own = [count for count, group in zip(counts, groups, strict=True) if group.source == source]
        metrics[f"source/{source}/pass@1"] = fmean(own) / settings.samples
    return metrics | describe(groups, len(plan.held_out) > 1) | {"prompts": len(groups)}, groups


def _passes(settings: EvalSettings, group: Group) -> int:
    labels = group.prompt.problem.layout.rewards
    judge = settings.pass_reward if settings.pass_reward in labels else labels[0]
    scores = [rollout.score for rollout in group.rollouts if judge not in rollout.score.failures]
    return sum((value := result.parts[judge]) is not None and value >= settings.pass_threshold for result in scores)
