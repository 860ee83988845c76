"""Working through the runs. A lane takes one after another, and keeps its engines warm between them."""

import os
import threading
import traceback
from collections.abc import Sequence

from grpo.cluster.runtime import check_cluster, running_ray
from grpo.errors import InputError, RunError, public_errors
from grpo.experiments.ablation.checks import Job
from grpo.experiments.ablation.folder import AblationFolder
from grpo.launch import launch
from grpo.processes import Engines
from grpo.runs.folder import RunFolder
from grpo.runs.interrupts import Interrupts, ThreadInterrupts
from grpo.runs.resume import Resume
from grpo.runs.terminal import say, speaker


class Lanes:
    def __init__(self, jobs: Sequence[Job], home: AblationFolder, allow_changes: bool, keep_checkpoints: bool) -> None:
        self.waiting, self.total, self.home = list(jobs), len(jobs), home
        self.allow_changes, self.keep_checkpoints = allow_changes, keep_checkpoints
        self._taking = threading.Lock()
        self._errors: list[BaseException] = []

    def run(self, count: int, interrupts: Interrupts) -> None:
        """The first lane is this thread, so a lone one meets a signal just as `grpo train` does."""
        needs = [job.needs for job in self.waiting if job.needs]
        with running_ray(needs[0].cluster, count * max(need.object_store for need in needs)):
            others = [(ThreadInterrupts(interrupts), threading.Event()) for _ in range(count - 1)]
            started = []
            try:
                with interrupts.held():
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
        engines = Engines(keep_warm=True)
        try:
            while job := self._take(engines, interrupts):
                label = speaker.set(f"[{job.run.title}] " * labelled)
                try:
                    self._train(job, engines, interrupts)
                finally:
                    speaker.reset(label)
        finally:
            engines.stop()

    def _take(self, engines: Engines, interrupts: Interrupts) -> Job | None:
        """The next run that these engines can serve, or else the next."""
        with self._taking:
            if not self.waiting:
                return None
            interrupts.check()
            check_cluster()  # without Ray, no further run could work
            fitting = (n for n, job in enumerate(self.waiting) if job.needs and job.needs.engines == engines.key)
            job = self.waiting.pop(next(fitting, 0))
            say(f"Run {self.total - len(self.waiting)} of {self.total}: {job.run.title}", style="bold")
            return job

    def _train(self, job: Job, engines: Engines, interrupts: Interrupts) -> None:
        config = job.run.placed_in(self.home.path)
        folder = RunFolder(config, True)
        try:
            with public_errors(), folder:
                launch(config, folder, Resume(folder, self.allow_changes), interrupts, None, engines)
                if not self.keep_checkpoints:
                    self.home.drop_checkpoints(job.run)
        except Exception as error:
            is_known = isinstance(error, InputError | RunError)
            say(f"error: {job.run.title} failed: {error if is_known else traceback.format_exc()}", style="red")
            self.home.record_failure(job.run, folder.logs.scrub(str(error) if is_known else repr(error)))


def _stop(lanes: list[tuple[ThreadInterrupts, threading.Event]], interrupts: Interrupts) -> None:
    """Ray must outlast the threads that use it. At a second signal, the janitor and the watchdogs clear up instead."""
    try:
        for lane, _ in lanes:
            lane.stop()
        for _, ended in lanes:
            if not ended.is_set() and not interrupts.forced:
                say("Waiting for the other runs to save. A further signal exits at once.")
                ended.wait()
    finally:
        if not all(ended.is_set() for _, ended in lanes):
            os._exit(130)
