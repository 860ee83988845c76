"""Proves that the rollout workers hold the learner's weights, by comparing the log-probs that both compute.

The gap is the mean absolute difference between the sampler's log-probs and the learner's on the same tokens. It is
measured on each batch, and on a probe: a few samples from a fixed random prompt.
"""

import math
import random
from statistics import fmean

from grpo.errors import RunError
from grpo.learner.learner import Learner
from grpo.rollout.sync import WeightSync
from grpo.types import Trajectory
from rollout_workers.types import Request, Sampling

GAP_LIMITS = {"float32": 1e-3, "bfloat16": 0.1}
PROBE_SAMPLES = 4
PROBE_TOKENS = 8
PROBE_LENGTH = 65 + PROBE_TOKENS  # so that the prompt fills two blocks of vLLM's prefix cache
PERTURBED_VERSION = -1
NOISE_SIZES = (0.05, 0.15, 0.5, 1.5, 5.0, 15.0)  # an adapter is a product of two matrices, and needs the larger ones


class SyncCheck:
    def __init__(self, sync: WeightSync, max_gap: float | None, temperature: float, vocabulary: int) -> None:
        self.sync, self.pool, self.learner = sync, sync.pool, sync.learner
        self.dtype = self.pool.spec.engine_spec.dtype
        self.limit = max_gap or GAP_LIMITS[self.dtype]
        self.sampling = Sampling(PROBE_SAMPLES, PROBE_TOKENS, temperature)
        length = min(PROBE_LENGTH, self.pool.spec.engine_spec.max_length) - PROBE_TOKENS
        self.cached_prompt, self.new_prompt = (
            Request(tuple(random.Random(seed).choices(range(vocabulary), k=length)), seed) for seed in (0, 1)
        )

    def check_gap(self, gap: float, step: int) -> None:
        if not gap <= self.limit:
            raise RunError(
                f"At step {step} the sampler's log-probs {self._describe(gap)}. The likely cause is a weight "
                "sync that left out a tensor (often a tied output head), or a prefix cache that was not "
                f"cleared: see {self.pool.workers[0].log}. If the gap has crept up to the limit, it is rounding: raise "
                "sync.max_logprob_gap."
            )

    def probe_gap(self) -> float:
        """Samples the probe on every worker, and returns the largest gap."""
        return self._worst_gap(self._sample(self.cached_prompt))

    def push_and_probe(self, version: int, failure: str) -> None:
        self.sync.push(version)
        if not (gap := self.probe_gap()) <= self.limit:
            raise RunError(f"{failure} Log-probs {self._describe(gap)}.")

    def self_test(self, has_adapter: bool) -> None:
        """Adds noise to every weight, syncs, compares log-probs, and restores the weights.

        A real update is often too small for a missed sync to show in that step's gap. This change is large enough.
        """
        if self.pool.version:  # the engines come from an earlier run
            self.push_and_probe(0, "The warm engines did not take the starting weights.")
        elif has_adapter:  # the engines have loaded only its base
            self.push_and_probe(0, "The engines did not take the weights with the starting adapter.")
        probes = self._sample(self.cached_prompt)
        if not (gap := self._worst_gap(probes)) <= self.limit:
            raise RunError(
                f"Before any weight sync, the sampler's log-probs {self._describe(gap)}. {self.pool.spec.engine} and "
                "the learner compute this model differently. Try model.dtype=float32 or rollout.engine=transformers."
            )
        self._perturb(probes[0])
        self.sync.push(PERTURBED_VERSION)
        if not (gap := self.probe_gap()) <= self.limit:
            raise RunError(f"The weight sync's self-test failed: log-probs {self._describe(gap)}. {self._diagnose()}")
        self.learner.run(Learner.restore)
        self.push_and_probe(0, "The weight sync's self-test failed: the first sync worked, but not the second.")

    def _perturb(self, probe: list[Trajectory]) -> None:
        """Adds noise until the old weights would give three times the limit, counting the limit as 0.1 at most."""
        for size in NOISE_SIZES:
            self.learner.run(Learner.perturb, size)
            if self._gap(probe) > 3 * min(self.limit, GAP_LIMITS["bfloat16"]):
                return

    def _diagnose(self) -> str:
        uncached = self._sample(self.new_prompt)
        if self._worst_gap(uncached) <= self.limit:
            return "A new prompt agrees and a cached one does not: the engine's prefix cache was not cleared."
        self.learner.run(Learner.restore)
        if min(map(self._gap, uncached)) <= self.limit:
            return "The engine still samples from the old weights: it loaded none of the new ones."
        return (
            "The engine has some of the new weights, but not all. The likely cause is a stale output head: "
            f"look for weights that were not loaded in {self.pool.workers[0].log}."
        )

    def _sample(self, request: Request) -> list[list[Trajectory]]:
        groups = self.pool.generate_on_each(request, self.sampling)
        return [[Trajectory.from_sample(request.prompt_ids, sample) for sample in group] for group in groups]

    def _gap(self, group: list[Trajectory]) -> float:
        pairs = zip(group, self.learner.run(Learner.logprobs, group), strict=True)
        return fmean(abs(a - b) for t, own in pairs for a, b in zip(t.sampler_logprobs, own, strict=True))

    def _worst_gap(self, groups: list[list[Trajectory]]) -> float:
        return max(map(self._gap, groups), key=lambda gap: (math.isnan(gap), gap))

    def _describe(self, gap: float) -> str:
        return f"differ from the learner's by {gap:.2g} on average, and the limit in {self.dtype} is {self.limit:g}"
