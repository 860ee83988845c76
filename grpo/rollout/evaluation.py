"""MERGED: `grpo eval --out`: each prompt's columns, pass rate and samples, in a file that can be trained on.

Held-out evaluation.
"""

import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean

from grpo.config.schema import Config, EvalSettings
from grpo.errors import InputError
from grpo.learner.group import LearnerGroup
from grpo.preflight.plan import Plan
from grpo.rollout.groups import Group, Metrics, describe, draw, each_source, score
from grpo.rollout.pool import Pool
from grpo.runs.files import write_text
from grpo.runs.secrets import find_secrets
from grpo.types import Trajectory

Drift = dict[str, float]


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass. Unbiased for pass@k."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def diversity(samples: Sequence[Sequence[int]]) -> float:
    """The mean Jaccard distance between two samples' sets of token pairs. It does not grow with their number."""
    sets = [set(pairwise([-1, *tokens])) for tokens in samples]  # -1 gives a lone token a pair
    return fmean(1 - len(a & b) / len(a | b) for a, b in combinations(sets, 2))


def run_evaluation(
    plan: Plan, pool: Pool, steps_done: int, learner: LearnerGroup | None = None
) -> tuple[Metrics, list[Group]]:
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


def check_out(path: Path, config: Config) -> None:
    """Before the evaluation. Only an earlier evaluation's file is overwritten, and never one that is being read."""
    if path.suffix.lower() not in (".jsonl", ".ndjson") or path.is_dir():
        raise InputError(f"--out must name a .jsonl file: {path}")
    sources = config.data.sources(False) + config.data.sources(True)
    if any(path.resolve().match(os.path.realpath(source.path)) for source in sources) and path.exists():
        raise InputError(f"--out: {path} is among the config's data, so it is not overwritten. Name another.")
    try:
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if b'"pass_rate": ' not in file.readline():
                    raise InputError(
                        f"--out: {path} is not an evaluation's file, so it is not overwritten. Name another."
                    )
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}. Name another.") from error


def write_pass_rates(path: Path, config: Config, groups: Sequence[Group]) -> None:
    mixed = len({group.source for group in groups}) > 1
    layouts = (group.prompt.problem.layout for group in groups)
    alike = not mixed or len({(layout.prompt_field, layout.answer_field) for layout in layouts}) == 1
    secrets = find_secrets(config)
    rows = (
        ({"source": group.source} if mixed else {})
        | group.prompt.problem.columns
        | ({} if alike else {"prompt": group.prompt.problem.content, "answer": group.prompt.problem.answer})
        | {
            "pass_rate": count_passes(config.eval, group) / len(group.rollouts),
            "samples": [
                {
                    "completion": rollout.text,
                    "reward": rollout.score.total,
                    "rewards": rollout.score.parts | rollout.score.extras,
                    **secrets.reward_texts(rollout.score),
                    "finish_reason": rollout.sample.finish_reason,
                }
                for rollout in group.rollouts
            ],
        }
        for group in groups
    )
    write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))
