"""Held-out evaluation."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations, pairwise
from statistics import fmean

from grpo.config.schema import EvalSettings
from grpo.learner.records import Trajectory
from grpo.plan import Plan
from grpo.rollouts import Group, Metrics, describe, draw, each_source, score
from rollout_workers.pool import Pool
from rollout_workers.team import Team

Drift = dict[str, float]


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass. Unbiased for pass@k."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def diversity(samples: Sequence[Sequence[int]]) -> float:
    """The mean Jaccard distance between two samples' sets of token pairs. It does not grow with their number."""
    sets = [set(pairwise([-1, *tokens])) for tokens in samples]  # -1 gives a lone token a pair
    return fmean(1 - len(a & b) / len(a | b) for a, b in combinations(sets, 2))


def run_evaluation(plan: Plan, pool: Pool, steps_done: int, learner: Team | None = None) -> tuple[Metrics, list[Group]]:
    settings, prompts = plan.config.eval, [prompt for share in plan.held_out for prompt in share.prompts]
    # Every evaluation of a run has the same seeds, so a change in the result is a change in the policy.
    stream = (plan.config.train.seed, "eval")
    groups = score(plan, prompts, draw(pool, prompts, plan.eval_sampling, *stream), steps_done, *stream)
    drifts: dict[str, Drift] = {}
    if learner and settings.drift:
        for source in (share.source.title for share in plan.held_out):
            own = (group for group in groups if group.source == source)
            drawn = [Trajectory.from_sample(tuple(g.prompt.token_ids), r.sample) for g in own for r in g.rollouts]
            drifts[source] = learner.run("drift", drawn, settings.samples, plan.eval_sampling.temperature or 1.0)
    measure = partial(_measure, settings, drifts)
    return measure(groups) | (each_source(groups, measure) if len(plan.held_out) > 1 else {}), groups


def _measure(settings: EvalSettings, drifts: Mapping[str, Drift], groups: Sequence[Group]) -> Metrics:
    counts = [count_passes(settings, group) for group in groups]
    metrics: Metrics = {
        f"pass@{k}": fmean(pass_at_k(settings.samples, count, k) for count in counts)
        for k in sorted({1, *settings.pass_at, settings.samples})
    }
    if settings.samples > 1:
        metrics["diversity"] = fmean(diversity([r.sample.token_ids for r in group.rollouts]) for group in groups)
    for key in next(iter(drifts.values()), {}):  # each source's mean counts for its samples, or for their tokens
        weights = [
            1 if key == "kl/per_sequence" else sum(len(r.sample.token_ids) for r in group.rollouts) for group in groups
        ]
        metrics[key] = fmean([drifts[group.source][key] for group in groups], weights)
    return metrics | describe(groups) | {"prompts": len(groups)}


def count_passes(settings: EvalSettings, group: Group) -> int:
    labels = group.prompt.problem.layout.rewards
    judge = settings.pass_reward if settings.pass_reward in labels else labels[0]
    scores = [rollout.score for rollout in group.rollouts if judge not in rollout.score.failures]
    return sum((value := result.parts[judge]) is not None and value >= settings.pass_threshold for result in scores)
