"""Sending the learner's weights to the rollout workers, and proving that they arrived."""

import math
import random
from statistics import fmean

from grpo.errors import RunError
from grpo.learner.group import LearnerGroup
from grpo.preflight.plan import PROBE_LENGTH, PROBE_TOKENS, Plan
from grpo.rollout.pool import Pool
from grpo.types import Trajectory
from rollout_workers.types import Request, Sampling

GAP_LIMITS = {"float32": 1e-3, "bfloat16": 0.1}
PROBE_SAMPLES = 4
DISTURBED_VERSION = -1
DISTURBANCES = (0.05, 0.15, 0.5, 1.5, 5.0, 15.0)  # an adapter is a product, and needs the larger ones


def has_new_weights(learned: dict[str, float]) -> bool:
    return bool(learned["updates"] or not learned["skipped"])


class WeightSync:
    def __init__(self, pool: Pool, learner: LearnerGroup, plan: Plan) -> None:
        self.pool, self.learner, self.engine, self.dtype = pool, learner, plan.engine, plan.spec.dtype
        self.has_adapter = bool(plan.model.adapter)  # which the engines start without
        self.overlaps = plan.config.max_staleness > 0
        self.limit = plan.config.sync.max_logprob_gap or GAP_LIMITS[self.dtype]
        self.sampling = Sampling(PROBE_SAMPLES, PROBE_TOKENS, plan.sampling.temperature)
        vocabulary = min(len(plan.model.tokenizer), plan.model.config.vocab_size)
        length = min(PROBE_LENGTH, plan.spec.max_length) - PROBE_TOKENS
        self.cached, self.fresh = (
            Request(tuple(random.Random(seed).choices(range(vocabulary), k=length)), seed) for seed in (0, 1)
        )

    def push(self, version: int) -> None:
        self.pool.load_weights(version)

    def push_and_probe(self, version: int, failure: str) -> None:
        self.push(version)
        if not (gap := self._worst_gap(self._draw(self.cached))) <= self.limit:
            raise RunError(f"{failure} Log-probs {self._differ(gap)}.")

    def check_batch(self, learned: dict[str, float], lag: int, step: int) -> None:
        """A stale batch differs from the learner for good reason, so its gap is only logged, under another name."""
        if not lag and learned["sync/logprob_gap"] > self.limit:  # if it is NaN, so is the loss: the step is skipped
            raise self._gap_error(learned["sync/logprob_gap"], step)
        if self.overlaps:
            learned |= {"staleness/lag": lag, "staleness/logprob_gap": learned.pop("sync/logprob_gap")}

    def after_step(self, learned: dict[str, float], step: int) -> None:
        """If no batch will compare equal versions of the weights, a probe does, before any is drawn from them."""
        if has_new_weights(learned):
            self.push(version=step)
        if self.overlaps:
            learned["sync/logprob_gap"] = gap = self._worst_gap(self._draw(self.cached))
            if not gap <= self.limit:
                raise self._gap_error(gap, step)

    def _gap_error(self, gap: float, step: int) -> RunError:
        return RunError(
            f"At step {step} the sampler's log-probs {self._differ(gap)}. The likely cause is a weight "
            "sync that left out a tensor (often a tied output head), or a prefix cache that was not "
            f"cleared: see {self.pool.actors[0].log}. If the gap has crept up to the limit, it is rounding: raise "
            "sync.max_logprob_gap."
        )

    def self_test(self) -> None:
        """Changes every weight, syncs, compares log-probs, and restores the weights.

        A real update is often too small for a missed sync to show in that step's gap. This change is not.
        """
        if self.pool.version:  # they come from an earlier run
            self.push_and_probe(0, "The warm engines did not take the starting weights.")
        elif self.has_adapter:
            self.push_and_probe(0, "The engines did not take the weights with the starting adapter.")
        probes = self._draw(self.cached)
        if not (gap := self._worst_gap(probes)) <= self.limit:
            raise RunError(
                f"Before any weight sync, the sampler's log-probs {self._differ(gap)}. {self.engine} and the "
                "learner compute this model differently. Try model.dtype=float32 or rollout.engine=transformers."
            )
        self._disturb(probes[0])
        self.push(DISTURBED_VERSION)
        if not (gap := self._worst_gap(self._draw(self.cached))) <= self.limit:
            cause = self._diagnose(self._draw(self.fresh))
            raise RunError(f"The weight sync's self-test failed: log-probs {self._differ(gap)}. {cause}")
        self.learner.run("restore")
        self.push_and_probe(0, "The weight sync's self-test failed: the first sync worked, but not the second.")

    def _disturb(self, probe: list[Trajectory]) -> None:
        """By the least amount that a worker which kept its weights could not pass for rounding."""
        for size in DISTURBANCES:
            self.learner.run("perturb", size)
            if self._gap(probe) > 3 * min(self.limit, GAP_LIMITS["bfloat16"]):
                return

    def _diagnose(self, uncached: list[list[Trajectory]]) -> str:
        if self._worst_gap(uncached) <= self.limit:
            return "A new prompt agrees and a cached one does not: the engine's prefix cache was not cleared."
        self.learner.run("restore")
        if min(map(self._gap, uncached)) <= self.limit:
            return "The engine still samples from the old weights: it loaded none of the new ones."
        return (
            "The engine has some of the new weights, but not all. The likely cause is a stale output head: "
            f"look for weights that were not loaded in {self.pool.actors[0].log}."
        )

    def _draw(self, request: Request) -> list[list[Trajectory]]:
        groups = self.pool.generate_on_each(request, self.sampling)
        return [[Trajectory.from_sample(request.prompt_ids, sample) for sample in group] for group in groups]

    def _gap(self, group: list[Trajectory]) -> float:
        learned = self.learner.run("logprobs", group)
        pairs = zip(group, learned, strict=True)
        return fmean(abs(a - b) for t, own in pairs for a, b in zip(t.sampler_logprobs, own, strict=True))

    def _worst_gap(self, groups: list[list[Trajectory]]) -> float:
        return max(map(self._gap, groups), key=lambda gap: (math.isnan(gap), gap))

    def _differ(self, gap: float) -> str:
        return f"differ from the learner's by {gap:.2g} on average, and the limit in {self.dtype} is {self.limit:g}"
