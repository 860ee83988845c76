"""Running an ablation's jobs, several at a time if they fit."""

import os
import shutil
import threading
import traceback
from collections.abc import Sequence

import psutil

from grpo.cluster.runtime import check_cluster, running_ray
from grpo.errors import InputError, RunError, logger, public_errors
from grpo.experiments.ablation.fork import fork
from grpo.experiments.ablation.jobs import Job, Requirements
from grpo.experiments.ablation.runs import AblationFolder, PlannedRun
from grpo.experiments.ablation.start import SharedStarts
from grpo.launch import launch
from grpo.preflight.memory import samples_room
from grpo.runs.files import nearest_existing
from grpo.runs.folder import RunFolder
from grpo.runs.interrupts import Interrupts, ThreadInterrupts
from grpo.runs.progress import Display
from grpo.runs.resume import Resume
from grpo.runs.secrets import start_user_code
from grpo.runs.terminal import line_prefix, say
from grpo.sync.pool import PoolCache


def count_parallel_runs(needs: Sequence[Requirements], wanted: int | None) -> int:
    """How many runs go at once. A run is never given fewer threads to fit, as that would change its rounding."""
    machines = needs[0].machines
    if gpus := max(need.gpus for need in needs):
        room = sum(machine.gpus for machine in machines) // gpus
        if wanted and min(wanted, len(needs)) > room:
            raise InputError(f"parallel: each run takes {gpus} GPUs, so there is room for {room}. Lower it.")
    else:
        memory = sum(machine.memory if machine.node else psutil.virtual_memory().available for machine in machines)
        by_cores = sum(machine.cores for machine in machines) // max(need.cores for need in needs)
        room = int(min(by_cores, memory // max(need.memory for need in needs)))
    return max(1, min(wanted or room, len(needs)))


def warn_of_full_disk(needs: Sequence[Requirements], ablation: AblationFolder, keep: bool) -> None:
    needed = sum(4 * need.facts["parameters"] * (4 if keep else 1) for need in needs)
    if (free := shutil.disk_usage(nearest_existing(ablation.path)).free) < needed:
        fix = "Free some space, or set keep_checkpoints=false" if keep else "Free some space"
        logger.warning(f"the runs will leave at least {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free. {fix}.")


class Scheduler:
    """Runs the jobs on one or more threads. Each thread keeps its rollout workers from one run to the next."""

    def __init__(
        self,
        jobs: Sequence[Job],
        ablation: AblationFolder,
        allow_changes: bool,
        keep_checkpoints: bool,
        side_by_side: int,
    ) -> None:
        self.waiting, self.total, self.ablation = list(jobs), len(jobs), ablation
        self.allow_changes, self.keep_checkpoints, self.side_by_side = allow_changes, keep_checkpoints, side_by_side
        self.unfinished = {job.run.path for job in jobs}
        self.starts = SharedStarts(ablation.path / "start")
        self._queue = threading.Condition()
        self.failures: dict[str, str] = {}  # by the run's path
        self._errors: list[BaseException] = []

    def run(self, count: int, interrupts: Interrupts) -> None:
        """Uses `count` threads. One is the calling thread, so that a signal acts on its run as in `grpo train`."""
        needs = [job.requirements for job in self.waiting if job.requirements]
        samples = samples_room(count * max(need.samples for need in needs))
        with running_ray(needs[0].cluster, count * max(need.object_store for need in needs) + samples):
            others = [(ThreadInterrupts(interrupts), threading.Event()) for _ in range(count - 1)]
            started = []
            try:
                with interrupts.deferred():
                    for other in others:
                        threading.Thread(target=self._on_thread, args=other, daemon=True).start()
                        started.append(other)
                self._work(interrupts, labelled=count > 1)
                for _, ended in started:
                    ended.wait()
            finally:
                _stop(started, interrupts)
        if self._errors:
            raise self._errors[0]

    def _on_thread(self, interrupts: ThreadInterrupts, ended: threading.Event) -> None:
        try:
            self._work(interrupts, labelled=True)
        except BaseException as error:
            self._errors.append(error)
        finally:
            ended.set()

    def _work(self, interrupts: Interrupts, labelled: bool) -> None:
        pools = PoolCache(keep_warm=True)
        try:
            while job := self._take(pools, interrupts):
                label = line_prefix.set(f"[{job.run.title}] " if labelled else "")
                try:
                    self._train(job, pools, interrupts)
                finally:
                    line_prefix.reset(label)
                    with self._queue:
                        self.unfinished.remove(job.run.path)
                        self._queue.notify_all()
        finally:
            pools.stop()

    def _take(self, pools: PoolCache, interrupts: Interrupts) -> Job | None:
        """Takes the next waiting job, preferring one that can use the rollout workers that are already running."""
        with self._queue:
            while self.waiting and not any(map(self._is_ready, self.waiting)):
                interrupts.check()
                self._queue.wait(0.2)
            if not self.waiting:
                return None
            interrupts.check()
            check_cluster()  # without Ray, no further run could work
            ready = list(filter(self._is_ready, self.waiting))
            job = next((job for job in ready if job.requirements and pools.holds(job.requirements.pool)), ready[0])
            self.waiting.remove(job)
            say(f"Run {self.total - len(self.waiting)} of {self.total}: {job.run.title}", style="bold")
            return job

    def _is_ready(self, job: Job) -> bool:
        return not (job.needs_fork and job.run.base and job.run.base.path in self.unfinished)

    def _fork(self, job: Job, base: PlannedRun) -> None:
        assert base.stop_at
        assert job.requirements
        if failure := self.failures.get(base.path):
            raise RunError(f"The base failed before step {base.stop_at}, where this arm starts: {failure}")
        say(f"Starting from step {base.stop_at} of the base.")
        place = self.ablation.path
        fork(base.placed_in(place), job.run.placed_in(place), base.stop_at, job.requirements.facts)

    def _train(self, job: Job, pools: PoolCache, interrupts: Interrupts) -> None:
        config = job.run.placed_in(self.ablation.path)
        folder, stop_at = RunFolder(config, True), job.run.stop_at
        share = None if job.run.fork_at else self.starts  # a fork's arms get the base's evaluations
        try:
            if job.needs_fork and job.run.base:
                with public_errors():
                    self._fork(job, job.run.base)
            with public_errors(), folder:
                resume = Resume(folder, self.allow_changes)
                with (
                    Display(done=resume.step) as display,
                    start_user_code(config) as code,
                ):
                    display.phase("reading the data", announce=True)
                    launch(
                        config,
                        code,
                        folder,
                        resume,
                        display,
                        interrupts,
                        pools=pools,
                        sharing=share,
                        stop_at=stop_at,
                        side_by_side=self.side_by_side,
                    )
                if not self.keep_checkpoints:
                    self.ablation.remove_checkpoints(job.run)
        except Exception as error:
            is_known = isinstance(error, InputError | RunError)
            say(f"error: {job.run.title} failed: {error if is_known else traceback.format_exc()}", style="red")
            self.failures[job.run.path] = folder.secrets.scrub(str(error) if is_known else repr(error))
            self.ablation.record_failure(job.run, self.failures[job.run.path])


def _stop(threads: list[tuple[ThreadInterrupts, threading.Event]], interrupts: Interrupts) -> None:
    """Waits for the other threads, which need Ray until they have saved. A second signal exits this process at once."""
    try:
        for thread_interrupts, _ in threads:
            thread_interrupts.stop()
        for _, ended in threads:
            if not ended.is_set() and not interrupts.forced:
                say("Waiting for the other runs to save. A further signal exits at once.")
                ended.wait()
    finally:
        if not all(ended.is_set() for _, ended in threads):
            os._exit(130)
