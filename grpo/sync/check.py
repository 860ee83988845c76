"""Proves that the rollout workers hold the learner's weights.

One proof is the gap: the mean absolute difference between the sampler's log-probs and the learner's on the same tokens.
It is measured on each batch, and on a probe, which is a few samples from a fixed random prompt. A small tensor can hide
below the gap's limit, so the self-test at the start also compares the engines' tensors themselves.
"""

import math
import random
from fnmatch import fnmatchcase
from statistics import fmean

from grpo.config.sections import SyncSettings
from grpo.errors import RunError
from grpo.learner.learner import Learner
from grpo.sync.pool import Worker
from grpo.sync.weights import WeightSync
from grpo.types import Metrics, StepResult, Trajectory
from rollout_workers.engine import Engine
from rollout_workers.types import Request, Sampling

GAP_LIMITS = {"float32": 1e-3, "bfloat16": 0.1}
# More and shorter samples would be quicker, but would share more contexts. In bfloat16, one context in which rounding
# picks another expert could then fail a sound sync.
PROBE_SAMPLES = 4
PROBE_TOKENS = 8
PROBE_LENGTH = 65 + PROBE_TOKENS  # so that the prompt fills two blocks of vLLM's prefix cache
PERTURBED_VERSION = -1
NOISE_SIZES = (0.05, 0.15, 0.5, 1.5, 5.0, 15.0)
MARGIN = 3  # how many times further a perturbation moves log-probs than the gap that is accepted after it
ENOUGH_MOVEMENT = 1.5  # whatever the limit is; more noise would only magnify rounding
NAMES_SHOWN = 8
FAILED = "The weight sync's self-test failed"


class SyncCheck:
    def __init__(
        self,
        sync: WeightSync,
        settings: SyncSettings,
        temperature: float,
        vocabulary: int,
        stale: bool,
        opening: Request | None = None,
    ) -> None:
        """`stale` says that batches may come from older weights. They cannot show a failed sync, so a probe does.

        In a run with images, the probe's prompt begins with `opening`, which shows one.
        """
        self.sync, self.pool, self.stale, self.unchecked = sync, sync.pool, stale, settings.unchecked_tensors
        self.dtype = self.pool.spec.engine_spec.dtype
        self.limit = settings.max_logprob_gap or GAP_LIMITS[self.dtype]
        self.sampling = Sampling(PROBE_SAMPLES, PROBE_TOKENS, temperature)
        spec, opening = self.pool.spec.engine_spec, opening or Request((), 0)
        length = min(PROBE_LENGTH, spec.max_length - len(opening.prompt_ids)) - PROBE_TOKENS
        tokens = [token for token in range(vocabulary) if not (spec.vision and token in spec.vision.banned)]
        self.cached_prompt, self.new_prompt = (
            Request((*opening.prompt_ids, *random.Random(seed).choices(tokens, k=length)), seed, opening.images)
            for seed in (0, 1)
        )

    def check_batch(self, result: StepResult, lag: int, step: int) -> Metrics:
        """A stale batch has a gap, and a step that was skipped may have one of NaN."""
        if not lag and not (result.skipped and math.isnan(result.logprob_gap)):
            self.check_gap(result.logprob_gap, step)
        return {"staleness/logprob_gap" if self.stale else "sync/logprob_gap": result.logprob_gap}

    def check_sync(self, step: int) -> Metrics:
        if not self.stale:
            return {}
        self.check_gap(gap := self.probe_gap(), step)
        return {"sync/logprob_gap": gap}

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

    def self_test(self, has_other_weights: bool, may_repeat: bool = True) -> None:
        """Changes every weight and syncs, which must change every row of every tensor in the engines.

        Then it restores the weights and syncs again, which must give back what the engines had before.
        Log-probs are compared each time as well, which shows stale caches and whatever else an engine derives.
        """
        if self.pool.version:  # the engines come from an earlier run
            self.push_and_probe(0, "The warm engines did not take the starting weights.")
        elif has_other_weights:  # the engines have loaded the model without its adapter or its warm-up
            self.push_and_probe(0, "The engines did not take the weights that training starts from.")
        probes = self._sample(self.cached_prompt)
        if not (gap := self._worst_gap(probes)) <= self.limit:
            raise RunError(
                f"Before any weight sync, the sampler's log-probs {self._describe(gap)}. {self.pool.spec.engine} and "
                "the learner compute this model differently. Try model.dtype=float32 or rollout.engine=transformers."
            )
        hashed = list(self.sync.on_all_workers(lambda worker: worker.call(Engine.take_fingerprints)))
        moved = self._perturb(probes[0])
        self.sync.push(PERTURBED_VERSION)
        for worker, changes in self.pool.changes(hashed).items():
            if not changes.changed:
                raise RunError(f"{FAILED}: {worker.name} still samples from the old weights. See {worker.log}")
            self._refuse(worker, changes.stale, "kept old values")
        gap, limit = self.probe_gap(), min(self.limit, moved / MARGIN)
        diagnosis = None if gap <= limit else self._diagnose(limit)  # it waits, as the next check may name a tensor
        self.sync.on_learner(Learner.restore)
        self.sync.push(0)
        for worker, changes in self.pool.changes(hashed).items():
            self._refuse(worker, changes.changed, "did not return to their first values")
        if not any(worker in self.pool.workers for worker in hashed):
            if not may_repeat:
                raise RunError(f"{FAILED}: every rollout worker was lost during it, twice. See {hashed[0].log}")
            self.self_test(has_other_weights=False, may_repeat=False)  # their replacements had no fingerprints
            return
        if diagnosis:
            raise RunError(f"{FAILED}: log-probs {self._describe(gap, limit)}. {diagnosis}")
        if not (gap := self.probe_gap()) <= self.limit:
            raise RunError(f"{FAILED}: the first sync worked, but not the second. Log-probs {self._describe(gap)}.")

    def _refuse(self, worker: Worker, tensors: list[str], fault: str) -> None:
        if names := [name for name in tensors if not any(fnmatchcase(name, each) for each in self.unchecked)]:
            more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
            raise RunError(
                f"{FAILED}: these tensors of {worker.name} {fault}: {', '.join(names[:NAMES_SHOWN])}{more}. The engine "
                f"cannot reload this model: see {worker.log}, or try rollout.engine=transformers. If they are no "
                "weights of the model, list them in sync.unchecked_tensors."
            )

    def _perturb(self, probe: list[Trajectory]) -> float:
        """Adds noise until the old weights would be far over the limit, and returns the gap that they would give."""
        for size in NOISE_SIZES:
            self.sync.on_learner(Learner.perturb, size)
            if (moved := self._worst_gap([probe])) > min(MARGIN * self.limit, ENOUGH_MOVEMENT):
                break
        return moved

    def _diagnose(self, limit: float) -> str:
        if self._worst_gap(self._sample(self.new_prompt)) <= limit:
            return "A new prompt agrees and a cached one does not: the engine's prefix cache was not cleared."
        return (
            "Every tensor has changed, so the engine either keeps something that it derived from the old weights, or "
            "computes this model differently. Try model.dtype=float32 or rollout.engine=transformers."
        )

    def _sample(self, request: Request) -> list[list[Trajectory]]:
        drawn = self.sync.on_all_workers(lambda worker: worker.call(Engine.generate, [request], self.sampling))
        for worker, (group,) in drawn.items():
            self.pool.check_versions(worker, group)
        ids, images = request.prompt_ids, request.images
        return [[Trajectory.from_sample(ids, sample, images) for sample in group] for (group,) in drawn.values()]

    def _worst_gap(self, groups: list[list[Trajectory]]) -> float:
        """The learner scores all groups in one call, and each distinct sample once. Sound workers draw the same."""
        distinct = {t.token_ids.tobytes(): t for group in groups for t in group}
        own = dict(zip(distinct, self.sync.on_learner(Learner.logprobs, list(distinct.values())), strict=True))
        gaps = (
            fmean(
                abs(a - b) for t in group for a, b in zip(t.sampler_logprobs, own[t.token_ids.tobytes()], strict=True)
            )
            for group in groups
        )
        return max(gaps, key=lambda gap: (math.isnan(gap), gap))

    def _describe(self, gap: float, limit: float | None = None) -> str:
        limit = limit or self.limit
        return f"differ from the learner's by {gap:.2g} on average, and the limit in {self.dtype} is {limit:.3g}"
