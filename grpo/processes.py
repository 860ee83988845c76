"""Starts Ray, the rollout workers and the learner as a plan says, and ends them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from grpo.cluster.actors import ActorOptions
from grpo.cluster.placement import PlacementGroup
from grpo.cluster.runtime import running_ray
from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.config.training import LoraSettings
from grpo.episodes.player import Player
from grpo.learner.actors import LearnerActors
from grpo.learner.models import LearnerSpec
from grpo.preflight.memory import object_store_bytes, samples_bytes, samples_room
from grpo.preflight.types import Plan
from grpo.rollout.evaluation import Evaluator
from grpo.rollout.groups import GroupScorer, Sampler
from grpo.rollout.scheduler import Scheduler
from grpo.sync.pool import PoolCache, WorkerPool
from grpo.sync.weights import WeightSync
from rollout_workers.types import Turns

WORKER_MEMORY = "Lower rollout.kv_cache_gib, rollout.max_concurrent or rollout.workers."
LEARNER_MEMORY = (
    "Lower learner.micro_batch_tokens or learner.logit_chunk_tokens, which leave the gradient as it is. If the model "
    "itself does not fit, raise learner.workers or set lora.rank. `grpo check` estimates what is needed."
)
SHARED_MEMORY = "Set cluster.always_offload=true, so that the other side leaves the GPU. If that is not enough: "


def _advice(plan: Plan, for_one_side: str) -> str:
    keeps_more = plan.placement.shares_gpus and plan.engine_spec.turns != Turns()
    return SHARED_MEMORY * keeps_more + for_one_side


def _rollout_workers(plan: Plan, logs: Path, pools: PoolCache) -> contextlib.AbstractContextManager[WorkerPool]:
    options = ActorOptions(
        plan.placement.worker, logs, plan.config.recovery, _advice(plan, WORKER_MEMORY), plan.config.profile
    )
    return pools.open(plan.pool_spec, options)


def ray_for(plan: Plan) -> contextlib.AbstractContextManager[None]:
    return running_ray(plan.config.cluster, object_store_bytes(plan) + samples_room(samples_bytes(plan)))


@contextlib.contextmanager
def training_processes(plan: Plan, spec: LearnerSpec, logs: Path, pools: PoolCache) -> Iterator[WeightSync]:
    """Starts Ray, the rollout workers and the learner, and yields the weight sync that connects the last two."""
    config, shares_gpus, ranks = plan.config, plan.placement.shares_gpus, plan.placement.ranks
    options = ActorOptions(plan.placement.learner, logs, config.recovery, _advice(plan, LEARNER_MEMORY), config.profile)
    with ray_for(plan), contextlib.ExitStack() as stack:
        # The learner is placed first, as its ranks gain most from being on the same node. On unequal nodes, it may
        # take the room that a tensor-parallel engine needed.
        placement = PlacementGroup(options.resources, 0 if shares_gpus else ranks)
        stack.callback(placement.release)
        pool = stack.enter_context(_rollout_workers(plan, logs, pools))
        placement.wait("the learner", config.recovery.placement_timeout)
        if shares_gpus:
            strategies = [group.scheduling_strategy() for group in pool.placements.values()]
        else:
            strategies = [placement.scheduling_strategy(rank) for rank in range(ranks)]
        learner = LearnerActors(options, strategies)
        stack.callback(learner.stop)
        sync = WeightSync(pool, learner)
        if sync.turns:  # the engines fill the GPUs as they start, so meanwhile the learner can only do its imports
            importing = learner.start_imports()
            pool.wait_until_started()
            sync.make_room_for_learner()
            learner.wait(importing)
        learner.build(spec)
        pool.wait_until_started()
        yield sync


@contextlib.contextmanager
def evaluation_processes(plan: Plan, logs: Path) -> Iterator[tuple[WorkerPool, WeightSync | None]]:
    if plan.teacher:  # the learner needs no reference, and any adapter is already merged into the model
        without_reference = AlgorithmSettings(kl=KLSettings(term="none"))
        spec = replace(plan.learner_spec, algorithm=without_reference, lora=LoraSettings(), adapter=None)
        with training_processes(plan, spec, logs, PoolCache()) as sync:
            yield sync.pool, sync
        return
    with (
        running_ray(plan.config.cluster, samples_room(samples_bytes(plan))),
        _rollout_workers(plan, logs, PoolCache()) as pool,
    ):
        pool.wait_until_started()
        yield pool, None


@contextlib.contextmanager
def evaluating(plan: Plan, pool: WorkerPool, sync: WeightSync | None) -> Iterator[Evaluator]:
    """Yields the evaluator, whose sampler and scorer serve the training batches too."""
    config, stops, settings = plan.config, plan.sampling.stop_token_ids, plan.config.environments.values()
    in_rounds = not plan.engine_spec.in_flight and (not settings or any(each.reproducible for each in settings))
    most_episodes = min((each.max_concurrent for each in settings), default=1)
    prepare = sync.prepare_to_sample if sync else pool.replace_all_lost
    with contextlib.ExitStack() as stack:
        endpoint = None
        if any(each.is_agent for each in settings):
            from grpo.episodes.endpoint import Endpoint  # OpenAI's types are slow to import

            endpoint = stack.enter_context(contextlib.closing(Endpoint()))
        scheduler = stack.enter_context(contextlib.closing(Scheduler(pool, prepare, in_rounds, most_episodes)))
        player = Player(plan.conversations, plan.engine_spec.max_length, plan.code.scorer.costly_fields, endpoint)
        scorer = GroupScorer(plan.code.scorer, plan.model.tokenizer, stops, config.train.steps)
        sampler, has_teacher = Sampler(scheduler, player), bool(plan.teacher)
        yield Evaluator(config.eval, plan.held_out, sampler, plan.eval_sampling, scorer, config.train.seed, has_teacher)
