"""Prints a phase's seconds with one optimisation off: `python -m benchmarks.speed.without PHASE NAME JOB RUN`."""

import json
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed.limit import batches
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import LearnerSettings, TrainSettings
from grpo.learner import cpu_kernels, models
from grpo.learner.batch import Batch
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.learner.policy import Policy
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup
from rollout_workers import compat, vllm_engine
from rollout_workers.types import EngineSpec, Request, Sampling

SETTINGS = {
    "prefix tree": {"prefix_tree": False},
    "sparse attention": {"sparse_attention": False},
    "long passes": {"micro_batch_tokens": 512},
}
OTHER_IS_ONEDNN = cpu_kernels.has_onednn() and not cpu_kernels.prefers_onednn()
PATCHES = {
    "the faster library": (cpu_kernels, "prefers_onednn", lambda: OTHER_IS_ONEDNN),
    "tiled head": (Policy, "_reads_in_tiles", lambda _: False),
    "fused layers": (models, "fuse_layers", lambda _: None),
    "skipping equal groups": (Batch, "has_gradient", lambda *_: True),
    "small cache blocks": (vllm_engine, "BLOCK_SIZE", 128),
    "distinct prefixes": (vllm_engine, "share_prefixes", lambda _: None),
    "fused norms": (compat, "fuse_norms", lambda _: None),
}


def learning(job: dict[str, Any], groups: list[TrainingGroup], name: str, term: str) -> Any:
    algorithm, train = AlgorithmSettings.model_validate({"kl": {"term": term}}), TrainSettings(learning_rate=1e-12)
    lengths = job["settings"]["max_completion_length"], longest(job)
    settings = LearnerSettings.model_validate(SETTINGS.get(name, {}))
    learner = Learner(LearnerSpec(job["model"], "cpu", "float32", 1.0, *lengths, algorithm, train, settings))
    learner.models.equals_policy = lambda _: False  # type: ignore[method-assign, assignment]  # as after a real update
    return partial(learner.step, groups, compute_advantages(algorithm, groups), 1)


def sampling(job: dict[str, Any], groups: list[TrainingGroup]) -> Any:
    engine = vllm_engine.VllmEngine(EngineSpec(job["model"], "float32", "cpu", longest(job), job["samples"]))
    requests = [Request(tuple(ids), 100 * seed) for seed, ids in enumerate(job["prompt_ids"][: len(groups)])]
    size, limit = len(groups[0].rewards), job["settings"]["max_completion_length"]
    return partial(engine.generate, requests, Sampling(size, limit, 1.0, tuple(job["stops"])))


def longest(job: dict[str, Any]) -> int:
    return max(map(len, job["prompt_ids"])) + job["settings"]["max_completion_length"]


def main() -> None:
    phase, name, path, run = sys.argv[1:]
    job = json.loads(Path(path).read_bytes())
    groups = batches(job, Path(run))[0]
    if name in PATCHES:
        owner, attribute, value = PATCHES[name]
        assert hasattr(owner, attribute)
        setattr(owner, attribute, value)
    work = sampling(job, groups) if phase == "sample" else learning(job, groups, name, phase.partition(" ")[2])
    print(min(timeit.repeat(work, number=1, repeat=3)))


if __name__ == "__main__":
    main()
