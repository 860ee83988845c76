"""Evaluation on held-out prompts, and the file of pass rates that `grpo eval --out` writes."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo.config.data import DataSettings
from grpo.config.sections import EvalSettings
from grpo.data.loading import PromptSet
from grpo.data.problems import Problem
from grpo.errors import InputError
from grpo.learner.learner import Learner
from grpo.rollout.groups import Group, GroupScorer, Sampler, group_metrics, metrics_by_source
from grpo.rollout.passing import count_passes, pass_metrics
from grpo.runs.files import write_text
from grpo.runs.secrets import Secrets
from grpo.sync.weights import WeightSync
from grpo.types import Metrics
from rollout_workers.types import Ints, Sampling

Drift = dict[str, float]  # what the learner measures: the entropy, and the KL to the starting reference and the teacher


@dataclass(frozen=True)
class Evaluator:
    settings: EvalSettings
    held_out: list[PromptSet]
    sampler: Sampler
    sampling: Sampling
    scorer: GroupScorer
    seed: int
    has_teacher: bool = False

    def is_due(self, step: int, is_last: bool) -> bool:
        every = self.settings.every
        return bool(self.held_out) and (step == 0 or is_last or (every > 0 and step % every == 0))

    def run(self, steps_done: int, sync: WeightSync | None = None) -> tuple[Metrics, list[Group]]:
        prompts = [prompt for prompt_set in self.held_out for prompt in prompt_set.prompts]
        # Every evaluation of a run has the same seeds, so a change in the result is a change in the policy.
        groups = self.sampler.draw(prompts, self.sampling, (self.seed, "eval"))
        self.scorer.score(groups, steps_done)
        drifts: dict[str, Drift] = {}
        measures = [Learner.drift] * self.settings.drift + [Learner.teacher_kl] * self.has_teacher
        if sync and measures:
            temperature = self.sampling.temperature or 1.0
            for source in (prompt_set.source.title for prompt_set in self.held_out):
                trajectories = [each for group in groups if group.source == source for each in group.trajectories()]
                shared = sync.learner.share(trajectories)
                found = (sync.on_learner(method, shared, self.settings.samples, temperature) for method in measures)
                drifts[source] = {key: value for each in found for key, value in each.items()}
        measure = partial(_measure, self.settings, drifts)
        return measure(groups) | (metrics_by_source(groups, measure) if len(self.held_out) > 1 else {}), groups


def _measure(settings: EvalSettings, drifts: Mapping[str, Drift], groups: Sequence[Group]) -> Metrics:
    metrics = pass_metrics(settings, groups)
    if settings.samples > 1:
        drawn = ([r.token_ids for r in group.rollouts if r.turns] for group in groups)
        found = [diversity(samples) for samples in drawn if len(samples) > 1]  # a lost episode may have no tokens
        metrics["diversity"] = fmean(found) if found else None
    tokens = [sum(sum(rollout.lengths) for rollout in group.rollouts) for group in groups]
    for key in next(iter(drifts.values()), {}):  # a source is weighted by its samples, or by their tokens
        weights = [1] * len(groups) if key.endswith("per_sequence") else tokens
        metrics[key] = fmean([drifts[group.source][key] for group in groups], weights) if any(weights) else None
    return metrics | group_metrics(groups) | {"prompts": len(groups)}


def diversity(samples: Sequence[Ints]) -> float:
    """The mean Jaccard distance between two samples' sets of token pairs. It does not grow with their number."""

    def pairs(tokens: Ints) -> NDArray[np.int64]:
        ids = np.concatenate([[-1], tokens], dtype=np.int64)  # -1 gives a lone token a pair
        return np.unique(ids[:-1] * 2**32 + ids[1:])

    def distance(a: NDArray[np.int64], b: NDArray[np.int64]) -> float:
        shared = len(np.intersect1d(a, b, assume_unique=True))
        return 1 - shared / (len(a) + len(b) - shared)

    return fmean(distance(a, b) for a, b in combinations(map(pairs, samples), 2))


def check_out(path: Path, data: DataSettings) -> None:
    """Checks `--out` in advance. Only an earlier evaluation's file is overwritten, and never one that is being read."""
    if path.suffix.lower() not in (".jsonl", ".ndjson") or path.is_dir():
        raise InputError(f"--out must name a .jsonl file: {path}")
    sources = data.sources(False) + data.sources(True)
    if any(path.resolve().match(os.path.realpath(source.path)) for source in sources) and path.exists():
        raise InputError(f"--out: {path} is among the config's data, so it is not overwritten. Name another.")
    try:
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if not re.search(rb'"pass_rate": .*"samples": \[\{"completion": ', file.readline()):
                    raise InputError(
                        f"--out: {path} is not an evaluation's file, so it is not overwritten. Name another."
                    )
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}. Name another.") from error


def _under_usual_names(problem: Problem) -> dict[str, Any]:
    columns = {name: cell for name, cell in problem.columns.items() if name != problem.layout.image_column}
    images = {"images": list(problem.pictures.values())} if problem.pictures else {}
    return columns | {"prompt": problem.content, "answer": problem.answer} | images


def write_pass_rates(path: Path, groups: Sequence[Group], settings: EvalSettings, secrets: Secrets) -> None:
    """Writes each prompt's columns, pass rate and samples, in a form that can be trained on."""
    mixed = len({group.source for group in groups}) > 1
    layouts = (group.prompt.problem.layout for group in groups)
    alike = not mixed or len({(each.prompt_field, each.answer_field, each.image_column) for each in layouts}) == 1
    rows = (
        ({"source": group.source} if mixed else {})
        | (group.prompt.problem.columns if alike else _under_usual_names(group.prompt.problem))
        | {
            "pass_rate": count_passes(settings, group.prompt.problem.layout, group.rollouts).rate,
            "samples": [
                {
                    "completion": rollout.text_for_logs(secrets),
                    "passed": bool(count_passes(settings, group.prompt.problem.layout, [rollout]).passed),
                    "reward": rollout.score.total,
                    "rewards": rollout.score.parts | rollout.score.extras,
                    **secrets.reward_texts(rollout.score),
                    "finish_reason": rollout.finish_reason,
                    **rollout.for_logs(secrets),
                }
                for rollout in group.rollouts
            ],
        }
        for group in groups
    )
    write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))
