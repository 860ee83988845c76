"""The order in which a run starts: the last checks, then the run folder, then the processes, then the loop."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from grpo.cluster.actors import ActorOptions
from grpo.cluster.placement import PlacementGroup
from grpo.cluster.runtime import running_ray
from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.config.schema import Config
from grpo.config.training import LoraSettings
from grpo.data.order import PromptOrder
from grpo.episodes.player import Player
from grpo.errors import logger, public_errors
from grpo.learner.actors import LearnerActors
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.objective.notices import notices
from grpo.preflight.adapters import merge_adapter
from grpo.preflight.checks import check_disk, check_named_rewards, check_shared, run_facts
from grpo.preflight.memory import object_store_bytes, samples_bytes, samples_room
from grpo.preflight.mended import mended_faults
from grpo.preflight.plan import make_plan
from grpo.preflight.types import Plan
from grpo.rollout.batches import BatchSource
from grpo.rollout.curriculum import Curriculum
from grpo.rollout.evaluation import Evaluator, check_out, write_pass_rates
from grpo.rollout.groups import GroupScorer, Sampler
from grpo.rollout.in_flight import InFlightBatches
from grpo.rollout.scheduler import Scheduler
from grpo.runs.folder import RunFolder
from grpo.runs.interrupts import Interrupts
from grpo.runs.progress import Display
from grpo.runs.resume import Resume
from grpo.runs.saver import Saver
from grpo.runs.secrets import find_secrets
from grpo.runs.terminal import say
from grpo.runs.trackers import Trackers
from grpo.sync.check import SyncCheck
from grpo.sync.pool import PoolCache, WorkerPool
from grpo.sync.weights import WeightSync
from grpo.trainer import PhaseTimer, Trainer
from grpo.types import Callback, Metrics
from rewards.controls import of_unknown_form
from rewards.user_code import UserCode
from rollout_workers.types import Turns

WORKER_MEMORY = "Lower rollout.kv_cache_gib, rollout.max_concurrent or rollout.workers."
LEARNER_MEMORY = (
    "Lower learner.micro_batch_tokens or learner.logit_chunk_tokens, which leave the gradient as it is. If the model "
    "itself does not fit, raise learner.workers or set lora.rank. `grpo check` estimates what is needed."
)
SHARED_MEMORY = "Set cluster.always_offload=true, so that the other side leaves the GPU. If that is not enough: "


def launch(
    config: Config,
    code: UserCode,
    folder: RunFolder,
    resume: Resume,
    display: Display,
    interrupts: Interrupts,
    *,
    how_to_resume: Callable[[], str] | None = None,
    pools: PoolCache | None = None,
    callbacks: Sequence[Callback] = (),
    at_start: Callable[[Trainer], None] | None = None,
    stop_at: int | None = None,
    side_by_side: int = 0,
) -> None:
    """Trains one run. With `stop_at` it ends after that step, on the schedules of its full length.

    An ablation passes `pools`, to keep the rollout workers from one run to the next, and `at_start`, which is called
    just before the loop, to share the first evaluation. It divides the GPUs among the runs that go `side_by_side`.
    """
    plan = make_plan(config, code, training=True, revisions=resume.pinned_revisions(), side_by_side=side_by_side)
    check_named_rewards(plan)
    display.set_steps(stop_at or plan.config.train.steps)
    display.phase("fetching the weights", announce=not all(model.is_local for model in plan.models))
    for model in plan.models:
        model.fetch_weights()
    check_disk(plan, folder)
    check_shared(plan, folder.path)
    resume.begin(run_facts(plan), mended_faults(plan, resume.earlier_data))
    advice = f"To resume: {how_to_resume()}" if how_to_resume else None
    _introduce(plan, folder, resume, advice)
    display.phase("starting Ray and loading the model", announce=True)
    try:
        with (
            Trackers(config.logging, folder.path) as trackers,
            folder.recording_outcome(),
            folder.recording_timeline(config.profile),
            public_errors(started=True),
            _training_processes(plan, plan.learner_spec, folder.path / "logs", pools or PoolCache()) as sync,
            _sampling(plan, sync.pool, sync) as evaluator,
        ):
            trainer = _make_trainer(plan, sync, evaluator, folder, display, interrupts, stop_at)
            for notice in dict.fromkeys(chain(*sync.learner.wait(sync.learner.start(Learner.notices)))):
                logger.warning(notice)
            with trainer.timer.phase("testing the weight sync", announce=True):
                trainer.sync_check.self_test(has_adapter=bool(plan.model.adapter))
            if resume.checkpoint:
                trainer.resume(resume.checkpoint)
            folder.count_seconds("start", display.started)
            if at_start:
                at_start(trainer)
            trainer.run(after_step=lambda metrics: _after_step(metrics, trackers, callbacks))
    except BaseException as error:
        if advice:
            error.add_note(advice)
        raise


def launch_evaluation(config: Config, code: UserCode, display: Display, out: Path | None) -> Metrics:
    """Evaluates a model once. It needs no run folder, and a learner only to compare the model with a teacher."""
    if out:
        check_out(out, config.data)
    plan = make_plan(config, code, training=False)
    check_named_rewards(plan)
    display.phase("fetching the weights", announce=not all(model.is_local for model in plan.models))
    for model in plan.models:
        model.fetch_weights()
    check_shared(plan, None)
    say("\n".join([f"Evaluating {plan.summary()}", *plan.pass_summary()]))
    if plan.placement.gpus:
        say(plan.gpu_summary())
    with contextlib.ExitStack() as stack:
        if plan.model.adapter:  # there is no learner to send merged weights, so the engines load them from a folder
            display.phase("merging the adapter", announce=True)
            shared = plan.model.adapter.parent if plan.placement.is_cluster else None
            merged = stack.enter_context(tempfile.TemporaryDirectory(prefix=".grpo-merged-", dir=shared))
            merge_adapter(plan.model, Path(merged), plan.engine_spec.dtype)
            plan = replace(plan, engine_spec=replace(plan.engine_spec, model=merged))
        display.phase("starting Ray and loading the model", announce=True)
        logs = Path(tempfile.mkdtemp(prefix="grpo-eval-"))  # it is kept after a failure, whose message names it
        with _evaluation_processes(plan, logs) as (pool, sync), _sampling(plan, pool, sync) as evaluator:
            display.phase("evaluating", announce=True, unfinished=pool.unfinished)
            settings = config.eval.model_copy(update={"drift": False})  # a model has no drift from itself
            metrics, groups = replace(evaluator, settings=settings).run(steps_done=0, sync=sync)
        shutil.rmtree(logs)
    if out:
        write_pass_rates(out, groups, config.eval, find_secrets(config))
    return metrics


def _introduce(plan: Plan, folder: RunFolder, resume: Resume, advice: str | None) -> None:
    config = plan.config
    lines = [f"Training {plan.summary()}", f"Objective: {config.objective()}", *plan.pass_summary()]
    say("\n".join([*lines, f"Run folder: {folder.path}"]))
    if plan.placement.gpus:
        say(plan.gpu_summary())
    if config.control:
        say(f"Control: it is trained on the {config.control} reward, and evaluated on the real ones.")
    if config.control == "format" and (labels := of_unknown_form(config.rewards)):
        logger.warning(
            f"the format control cannot tell what form {', '.join(labels)} asks for, and pays any finished sample "
            "that is not blank. For a stricter control, add an arm with a reward of your own."
        )
    if config.control == "format" and not config.rewards:
        logger.warning("the format control knows nothing of the environment, and pays any finished last turn.")
    if resume.has_past:
        say(
            f"Resuming after step {resume.step}." if resume.step else "Starting again, as there is no whole checkpoint."
        )
    if advice:
        say(advice)  # now as well as on failure, since a run that is killed cannot say it
    for notice in notices(config.algorithm, config.train.updates, config.max_staleness > 0):
        logger.warning(notice)


def _advice(plan: Plan, for_one_side: str) -> str:
    keeps_more = plan.placement.shares_gpus and plan.engine_spec.turns != Turns()
    return SHARED_MEMORY * keeps_more + for_one_side


def _rollout_workers(plan: Plan, logs: Path, pools: PoolCache) -> contextlib.AbstractContextManager[WorkerPool]:
    options = ActorOptions(
        plan.placement.worker, logs, plan.config.recovery, _advice(plan, WORKER_MEMORY), plan.config.profile
    )
    return pools.open(plan.pool_spec, options)


@contextlib.contextmanager
def _training_processes(plan: Plan, spec: LearnerSpec, logs: Path, pools: PoolCache) -> Iterator[WeightSync]:
    """Starts Ray, the rollout workers and the learner, and yields the weight sync that connects the last two."""
    config, shares_gpus, ranks = plan.config, plan.placement.shares_gpus, plan.placement.ranks
    options = ActorOptions(plan.placement.learner, logs, config.recovery, _advice(plan, LEARNER_MEMORY), config.profile)
    store = object_store_bytes(plan) + samples_room(samples_bytes(plan))
    with running_ray(config.cluster, store), contextlib.ExitStack() as stack:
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
def _evaluation_processes(plan: Plan, logs: Path) -> Iterator[tuple[WorkerPool, WeightSync | None]]:
    if plan.teacher:  # the learner needs no reference, and any adapter is already merged into the model
        without_reference = AlgorithmSettings(kl=KLSettings(term="none"))
        spec = replace(plan.learner_spec, algorithm=without_reference, lora=LoraSettings(), adapter=None)
        with _training_processes(plan, spec, logs, PoolCache()) as sync:
            yield sync.pool, sync
        return
    with (
        running_ray(plan.config.cluster, samples_room(samples_bytes(plan))),
        _rollout_workers(plan, logs, PoolCache()) as pool,
    ):
        pool.wait_until_started()
        yield pool, None


@contextlib.contextmanager
def _sampling(plan: Plan, pool: WorkerPool, sync: WeightSync | None) -> Iterator[Evaluator]:
    """Yields the evaluator, whose sampler and scorer serve the training batches too."""
    config, stops, settings = plan.config, plan.sampling.stop_token_ids, plan.config.environments.values()
    in_rounds = not plan.engine_spec.in_flight and (not settings or any(each.reproducible for each in settings))
    most_episodes = min((each.max_concurrent for each in settings), default=1)
    prepare = sync.prepare_to_sample if sync else pool.replace_all_lost
    with contextlib.closing(Scheduler(pool, prepare, in_rounds, most_episodes)) as scheduler:
        player = Player(plan.conversations, plan.engine_spec.max_length, plan.code.scorer.costly_fields)
        scorer = GroupScorer(plan.code.scorer, plan.model.tokenizer, stops, config.train.steps)
        sampler, has_teacher = Sampler(scheduler, player), bool(plan.teacher)
        yield Evaluator(config.eval, plan.held_out, sampler, plan.eval_sampling, scorer, config.train.seed, has_teacher)


def _make_trainer(
    plan: Plan,
    sync: WeightSync,
    evaluator: Evaluator,
    folder: RunFolder,
    display: Display,
    interrupts: Interrupts,
    stop_at: int | None,
) -> Trainer:
    config, timer = plan.config, PhaseTimer(display, sync.pool.unfinished)
    weights = [prompt_set.source.weight for prompt_set in plan.train]
    order = PromptOrder([each.prompts for each in plan.train], weights, config.train.seed, config.data.shuffle)
    curriculum = None
    if config.data.curriculum.retire_above is not None:
        data = folder.facts["fingerprints"]["data.train"]
        curriculum = Curriculum(config.data.curriculum, config.eval, order, config.train.prompts_per_step, data)
    vocabulary = min(len(plan.model.tokenizer), plan.model.config.vocab_size)

    def write_checkpoint(path: Path) -> None:
        sync.on_learner(Learner.save, path)
        plan.model.save_beside_weights(path / "model", plan.sampling.stop_token_ids)

    return Trainer(
        train=config.with_steps(stop_at or config.train.steps).train,
        algorithm=config.algorithm,
        logging=config.logging,
        batches=(InFlightBatches if config.rollout.in_flight else BatchSource)(
            prompts=order,
            sampler=evaluator.sampler,
            sampling=plan.sampling,
            scorer=evaluator.scorer,
            algorithm=config.algorithm,
            train=config.train,
            control=config.control,
            max_staleness=config.max_staleness,
            has_several_sources=len(plan.train) > 1,
            timed=timer.timed,
            curriculum=curriculum,
        ),
        learner=sync.learner,
        sync=sync,
        sync_check=SyncCheck(sync, config.sync, plan.sampling.temperature, vocabulary, config.max_staleness > 0),
        evaluator=evaluator,
        saver=Saver(config.checkpoint, folder, write_checkpoint),
        folder=folder,
        display=display,
        timer=timer,
        interrupts=interrupts,
    )


def _after_step(metrics: dict[str, Any], trackers: Trackers, callbacks: Sequence[Callback]) -> bool:
    """Ends the run if a callback returns a boolean True, also numpy's or torch's. Other truthy values do not."""
    trackers.check()
    results = [callback(dict(metrics)) for callback in callbacks]
    ends = any((result.tolist() if hasattr(result, "tolist") else result) is True for result in results)
    if ends:
        say(f"A callback ends the run after step {metrics['step']}.")
    return ends
