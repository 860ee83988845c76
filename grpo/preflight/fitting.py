"""Fits a run to the memory: which placement it takes, how much an engine draws at once, and what is offloaded."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from grpo.config.rollout import USUAL_CONCURRENCY
from grpo.preflight.memory import (
    PROCESS,
    Estimate,
    bucket_bytes,
    engine_workspace,
    estimate,
    main_memory,
    sampler_bytes,
)
from grpo.preflight.placement import Placement
from grpo.preflight.types import Plan, count_prompts
from rollout_workers.types import Phase, Transport, Turns
from rollout_workers.vllm_engine import GIB, sequence_bytes

GPU_SHARE = 0.85  # what is planned with. The rest is for CUDA itself, a bucket, and the estimate's error.
MAX_CONCURRENCY = 2048


def fitted(plan: Plan, possible: Sequence[tuple[Placement, Transport]]) -> Plan:
    """Takes the first of the placements that fits, or else the first."""
    plans = [_placed(plan, placement, transport) for placement, transport in possible]
    return next(filter(_fits, plans), plans[0]) if len(plans) > 1 else plans[0]


def _placed(plan: Plan, placement: Placement, transport: Transport) -> Plan:
    plan = replace(plan, placement=placement)
    spec = replace(plan.engine_spec, transport=transport, shares_gpu=placement.shares_gpus)
    spec = replace(spec, concurrency=_concurrency(plan))
    if placement.device == "cuda":
        spec = replace(spec, cache_limit=_room_for_cache(plan, spec.concurrency))
    plan = replace(plan, engine_spec=spec)
    if placement.shares_gpus:
        room = 0 if plan.config.cluster.always_offload else GPU_SHARE * placement.gpu_memory
        plan = replace(plan, engine_spec=replace(spec, turns=_turns(estimate(plan), room)))
    return plan


def _concurrency(plan: Plan) -> int:
    """A worker's share of a batch, as far as the cache holds it."""
    config, spec, workers = plan.config, plan.engine_spec, plan.placement.workers
    batch = math.ceil(config.train.prompts_per_step / workers) * config.rollout.group_size
    if spec.device == "cpu":
        return min(batch, config.rollout.max_concurrent or USUAL_CONCURRENCY)
    # In training, an evaluation is too rare to be given memory that the learner would have to free in every step.
    evaluation = math.ceil(count_prompts(plan.held_out) / workers) * config.eval.samples
    batch = max(batch, min(evaluation, USUAL_CONCURRENCY)) if plan.train else evaluation
    held = 0
    if sequence := sequence_bytes(plan.model.config, spec):
        cache = spec.kv_cache_gib * GIB if spec.kv_cache_gib else _room_for_cache(plan, 0)
        held = int(cache / (sequence / 2 + sampler_bytes(plan)))  # on average, a sample is half drawn
    # Samples may be far shorter than their limit, and vLLM itself holds back those that its cache has no room for.
    derived = min(max(held, USUAL_CONCURRENCY), MAX_CONCURRENCY)
    tokens = spec.arguments.get("max_num_batched_tokens") or derived  # vLLM refuses more samples than that
    return min(batch, config.rollout.max_concurrent or min(derived, tokens))


def _room_for_cache(plan: Plan, concurrency: int) -> int:
    spec = plan.engine_spec
    weights = plan.shape.total * getattr(torch, spec.dtype).itemsize / spec.tensor_parallel
    memory, others = plan.placement.gpu_memory, 2 * (PROCESS["cuda"] + bucket_bytes(plan))  # those of both sides
    room = min(GPU_SHARE * memory, memory - others)
    return max(0, int(room - weights - engine_workspace(plan, concurrency)))


def _turns(need: Estimate, room: float) -> Turns | None:
    """While a side is idle, it keeps the most that fits beside the other one."""
    if need.shared(None) <= room:
        return None
    engine = Phase.SYNC if need.learning + need.engine_in(Phase.SYNC) <= room else Phase.LEARN
    kept = (phase for phase in (Phase.LEARN, Phase.SYNC) if need.learner_in(phase) + need.sampling <= room)
    return Turns(engine, next(kept, Phase.SAMPLE))


def _fits(plan: Plan) -> bool:
    need, placement = estimate(plan), plan.placement
    peak = need.shared(plan.engine_spec.turns) if placement.shares_gpus else max(need.learning, need.sampling)
    known = [machine for machine in placement.machines if machine.memory]
    return peak <= placement.gpu_memory and all(sum(main_memory(plan, need, m).values()) <= m.memory for m in known)
