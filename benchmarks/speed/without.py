"""Repeats a phase without some optimisations: `python -m benchmarks.speed.without PHASE JOB RUN FOLDER [NAME…]`.

It logs each pass as a run logs a step, and stops itself after the first, to take turns with another.
"""

import itertools
import json
import resource
import signal
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed.limit import batches
from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import LearnerSettings, TrainSettings
from grpo.learner import cpu_kernels, learner, models
from grpo.learner.batch import Batch
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.learner.policy import Policy
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup
from rollout_workers import vllm_engine
from rollout_workers.types import EngineSpec, Request, Sampling

SETTINGS: dict[str, dict[str, Any]] = {
    "prefix tree": {"prefix_tree": False},
    "sparse attention": {"sparse_attention": False},
    "long passes": {"micro_batch_tokens": 512},
}
OTHER_IS_ONEDNN = cpu_kernels.has_onednn() and not cpu_kernels.prefers_onednn()
PATCHES = {
    "the faster library": (cpu_kernels, "prefers_onednn", lambda: OTHER_IS_ONEDNN),
    "tiled head": (Policy, "_reads_in_tiles", lambda _: False),
    "fused layers": (models, "fuse_layers", lambda _: None),
    "shared prefix": (learner, "MIN_SHARED_PREFIX", {"cpu": sys.maxsize}),
    "skipping equal groups": (Batch, "has_gradient", lambda *_: True),
    "small cache blocks": (vllm_engine, "BLOCK_SIZE", 128),
    "distinct prefixes": (vllm_engine, "share_prefixes", lambda _: None),
}


def learning(job: dict[str, Any], groups: list[TrainingGroup], names: list[str], term: str) -> Any:
    algorithm, train = AlgorithmSettings.model_validate({"kl": {"term": term}}), TrainSettings(learning_rate=1e-12)
    lengths = job["settings"]["max_completion_length"], longest(job)
    settings = LearnerSettings.model_validate(dict(item for name in names for item in SETTINGS.get(name, {}).items()))
    rank = Learner(LearnerSpec(job["model"], "cpu", "float32", 1.0, *lengths, algorithm, train, settings))
    rank.models.equals_policy = lambda _: False  # type: ignore[method-assign, assignment]  # as after a real update
    return partial(rank.step, groups, compute_advantages(algorithm, groups), 1)


def sampling(job: dict[str, Any], groups: list[TrainingGroup]) -> Any:
    engine = vllm_engine.VllmEngine(EngineSpec(job["model"], "float32", "cpu", longest(job), job["samples"]))
    requests = [Request(tuple(ids), 100 * seed) for seed, ids in enumerate(job["prompt_ids"][: len(groups)])]
    size, limit = len(groups[0].rewards), job["settings"]["max_completion_length"]
    return partial(engine.generate, requests, Sampling(size, limit, 1.0, tuple(job["stops"])))


def longest(job: dict[str, Any]) -> int:
    return max(map(len, job["prompt_ids"])) + job["settings"]["max_completion_length"]


def main() -> None:
    phase, path, run, folder, *names = sys.argv[1:]
    job = json.loads(Path(path).read_bytes())
    groups = batches(job, Path(run))[0]
    for name in PATCHES.keys() & names:
        owner, attribute, value = PATCHES[name]
        assert hasattr(owner, attribute)
        setattr(owner, attribute, value)
    work = sampling(job, groups) if phase == "sample" else learning(job, groups, names, phase.partition(" ")[2])
    Path(folder).mkdir()
    with Path(folder, "metrics.jsonl").open("w", buffering=1) as log:
        for number in itertools.count():
            row = {"time/step": timeit.timeit(work, number=1), "peak": resource.getrusage(0).ru_maxrss / 2**20}
            print(json.dumps(row), file=log)
            if not number:
                signal.raise_signal(signal.SIGSTOP)


if __name__ == "__main__":
    main()
