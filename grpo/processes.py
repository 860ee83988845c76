"""Starting and stopping Ray, the rollout workers and the learner."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from grpo.cluster.actors import ActorOptions
from grpo.cluster.host import meeting_point
from grpo.cluster.placement import Reservation
from grpo.cluster.runtime import running_ray
from grpo.learner.group import LearnerGroup
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.learner.ranks import RankSpec
from grpo.preflight.memory import bucket_bytes
from grpo.preflight.plan import Plan
from grpo.rollout.pool import Pool
from rollout_workers.engine import ENGINES

WORKER_MEMORY = "Lower rollout.kv_cache_gib, rollout.max_concurrent or rollout.workers."
LEARNER_MEMORY = (
    "Lower learner.micro_batch_tokens or learner.logit_chunk_tokens, which leave the gradient as it is. If the model "
    "itself does not fit, raise learner.workers or set lora.rank. `grpo check` estimates what is needed."
)


def engine_key(plan: Plan) -> tuple[object, ...]:
    """All that goes into building the rollout workers. Plans that agree in it can use the same ones."""
    return plan.engine, plan.spec, plan.config.rollout.workers, plan.placement.worker


def object_store_bytes(plan: Plan) -> int:
    """Ray frees a bucket only in the background, and vLLM keeps padded embeddings until the last has come."""
    return 3 * bucket_bytes(plan) if plan.spec.transport == "object-store" else 0


class Engines:
    """Lends out rollout workers. If asked to, it keeps them after a run that ended well, for the next."""

    def __init__(self, keep_warm: bool = False) -> None:
        self.keep_warm = keep_warm
        self.key: tuple[object, ...] | None = None
        self._pool: Pool | None = None

    @contextlib.contextmanager
    def lend(self, plan: Plan, logs: Path) -> Iterator[Pool]:
        home = ActorOptions(
            plan.placement.worker, logs, plan.config.recovery, WORKER_MEMORY, profile=plan.config.profile
        )
        try:
            if self._pool and self.key == engine_key(plan):
                self._pool.move_to(home)
            else:
                self.stop()
                self._pool = Pool(ENGINES[plan.engine], plan.spec, plan.config.rollout.workers, home)
                self.key = engine_key(plan)
            yield self._pool
        except BaseException:
            self.stop()
            raise
        if not self.keep_warm:
            self.stop()

    def stop(self) -> None:
        if self._pool:
            self._pool.stop()
        self._pool = self.key = None


@contextlib.contextmanager
def sampling_processes(plan: Plan, logs: Path) -> Iterator[Pool]:
    with running_ray(plan.config.cluster), Engines().lend(plan, logs) as pool:
        pool.wait_until_started()
        yield pool


@contextlib.contextmanager
def training_processes(plan: Plan, logs: Path, engines: Engines | None = None) -> Iterator[tuple[Pool, LearnerGroup]]:
    config, shared, ranks = plan.config, plan.placement.shares_gpus, plan.config.learner.workers
    home = ActorOptions(plan.placement.learner, logs, config.recovery, LEARNER_MEMORY, profile=config.profile)
    with running_ray(config.cluster, object_store_bytes(plan)), contextlib.ExitStack() as stack:
        room = Reservation(home.resources, 0 if shared else ranks)  # first, as the ranks gain most from being close
        stack.callback(room.release)
        pool = stack.enter_context((engines or Engines()).lend(plan, logs))
        room.wait("the learner", config.recovery.placement_timeout)
        seats = [r.seat() for r in pool.roster.reservations.values()] if shared else map(room.seat, range(ranks))
        learner = LearnerGroup("learner", [replace(home, seat=seat) for seat in seats])
        stack.callback(learner.stop)
        _build(learner, pool, plan)
        pool.wait_until_started()
        pool.attach(learner)
        yield pool, learner


def _build(learner: LearnerGroup, pool: Pool, plan: Plan) -> None:
    ranks, seats = len(learner.actors), list[RankSpec | None]([None])
    if plan.placement.shares_gpus:  # the engines start awake, so the learner can only do its imports meanwhile
        importing = [actor.ask(id, Learner) for actor in learner.actors]
        pool.wait_until_started()
        pool.make_room()
        learner.wait(importing)
    if ranks > 1:
        point = learner.actors[0].ask(meeting_point).result()
        seats = [RankSpec(rank, ranks, point, plan.config.recovery.call_timeout) for rank in range(ranks)]
    spec = learner_spec(plan)
    learner.wait([actor.build(Learner, spec, seat) for actor, seat in zip(learner.actors, seats, strict=True)])


def learner_spec(plan: Plan) -> LearnerSpec:
    config = plan.config
    return LearnerSpec(
        model=plan.spec.model,
        device=plan.spec.device,
        dtype=plan.spec.dtype,
        temperature=plan.sampling.temperature,
        max_new_tokens=plan.sampling.max_new_tokens,
        max_length=plan.spec.max_length,
        algorithm=config.algorithm,
        train=config.train,
        settings=config.learner,
        reference=str(plan.reference.folder) if plan.reference else None,
        trust_remote_code=config.model.trust_remote_code,
        lora=config.lora,
        transport=plan.spec.transport,
        bucket_bytes=int(config.sync.bucket_mib * 2**20),
        checkpoint_names=plan.engine == "vllm",
        adapter=str(plan.model.adapter) if plan.model.adapter else None,
    )
