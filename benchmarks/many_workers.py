"""How the driver's cost in a step grows with the rollout workers: `python -m benchmarks.many_workers [k=v…]`.

It is a whole run in real Ray, with a tiny learner, in which each worker has one prompt. The engines are made up, and
answer after a random wait, so that their calls end one by one. The cost is the CPU time of the driver's process.
"""

import random
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median

import grpo
from grpo.commands.random_model import TINY, write_task
from grpo.preflight import plan
from grpo.sync.check import SyncCheck
from rollout_workers.buckets import Bucket
from rollout_workers.engine import ENGINES
from rollout_workers.types import Advanced, EngineSpec, Request, Sample, Sampling

STEPS, LONGEST_WAIT = 12, 0.2
# The samples' log-probs are made up too, so no gap may stop the run.
SETTINGS = ["sync.max_logprob_gap=1e9", "learner.threads=1", "rollout.threads=1", "logging.samples_every=0"]


class MadeUpEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self.version = 0

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        self._wait()
        return [[self._sample(request.seed + i, sampling) for i in range(sampling.samples)] for request in requests]

    def advance(self, requests: Mapping[int, tuple[Request, Sampling]], seconds: float, is_first: bool) -> Advanced:
        return Advanced({number: self.generate([request], how)[0] for number, (request, how) in requests.items()}, 0)

    def begin_weights(self) -> None:
        self._wait()

    def receive_weights(self, bucket: Bucket) -> None:
        self._wait()

    def finish_weights(self, version: int) -> None:
        self._wait()
        self.version = version

    def _wait(self) -> None:
        time.sleep(random.SystemRandom().uniform(0, LONGEST_WAIT))

    def _sample(self, seed: int, sampling: Sampling) -> Sample:
        length = sampling.max_new_tokens
        ids = random.Random(seed).choices(range(1, TINY["vocab_size"]), k=length)
        return Sample(ids, [-5.0] * length, "length", self.version, version_spans=((self.version, length),))


def cost(workers: int, overrides: Sequence[str]) -> float:
    """The median of the steps after the second, in milliseconds."""
    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        sections = {
            "rollout": {"workers": workers, "group_size": 2, "max_new_tokens": 4},
            "train": {"steps": STEPS, "prompts_per_step": workers},
            "output_dir": f"{folder}/run",
        }
        config = write_task(Path(folder), TINY, workers, 8, **sections)
        grpo.train(config, [*SETTINGS, *overrides], callbacks=[lambda _: times.append(time.process_time())])
    return 1000 * median(after - before for before, after in pairwise(times[1:]))


def main() -> None:
    ENGINES["vllm"] = MadeUpEngine  # type: ignore[assignment]
    plan.choose_engine = lambda *_: "vllm"
    SyncCheck.self_test = lambda *_, **__: None  # type: ignore[method-assign]
    few, many = (cost(workers, sys.argv[1:]) for workers in (8, 64))
    print(f"The driver's step takes {few:.0f} ms with 8 workers and {many:.0f} ms with 64: {many / few:.1f} times.")


if __name__ == "__main__":
    main()
