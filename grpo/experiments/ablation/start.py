"""The warm-up and the evaluation at step 0. Each is made once, and copied by every run that would get the same."""

import contextlib
import hashlib
import json
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from grpo.config.keys import is_marked
from grpo.config.supervised import SHARED_WITH_RL
from grpo.loop import Loop
from grpo.runs.files import atomic_folder, remove_partial_files
from grpo.runs.fingerprints import TEMPLATE
from grpo.runs.folder import RunFolder, flatten
from grpo.runs.logs import PICTURES, Logs, read_rows
from grpo.runs.terminal import say
from grpo.stages import Sharing
from grpo.warm_up import WarmUp
from rewards.marks import Mark

METRICS, SAMPLES = "metrics.jsonl", "eval-000000.jsonl"
ACT_LATER = Mark.TRAINING | Mark.DURATION | Mark.NOTHING  # if at all
FACTS = ("engine", "dtype", "versions", "hardware")


class SharedStarts(Sharing):
    """Keeps each in a folder that is named for all that decides it, so that it outlives a kill."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._locks: dict[str, threading.Lock] = {}
        remove_partial_files(folder)

    def evaluate_start(self, loop: Loop) -> None:
        if loop.state.step or not loop.evaluator.is_due(0, is_last=False):
            return
        with self._alone(loop, _name(loop), "the evaluation at step 0") as kept:
            if not _copy_into(loop, kept):
                loop.save_and_evaluate()
                _keep(loop.folder, kept)

    def warm_up(self, loop: WarmUp, run: Callable[[], None]) -> None:
        folder = loop.folder
        if any(entry["changes"] for entry in folder.facts.get("resumes", [])):  # its name might not say what made it
            run()
            return
        with self._alone(loop, _warm_up_name(loop), "the warm-up") as kept:
            if not kept.is_dir():
                run()
                with atomic_folder(kept) as copy:
                    shutil.copytree(folder.path / "model", copy / "model")
                    shutil.copyfile(folder.path / METRICS, copy / METRICS)
                return
            say("The warm-up is copied from an earlier run with the same model, examples, settings and seed.")
            with atomic_folder(folder.path / "model") as copy:
                shutil.copytree(kept / "model", copy, dirs_exist_ok=True)
            for row in read_rows(kept / METRICS, loop.train.steps)[loop.state.step :]:
                loop.logs.add_step(row["step"], row, [])
            loop.logs.flush()
            folder.update(model_step=loop.train.steps, status="finished")

    @contextlib.contextmanager
    def _alone(self, loop: Loop, name: str, what: str) -> Iterator[Path]:
        """If another run is making the same, this waits for it."""
        lock = self._locks.setdefault(name, threading.Lock())
        while not lock.acquire(timeout=0.2):
            loop.display.phase(f"waiting for {what}")
            loop.interrupts.check()
        try:
            yield self.folder / name
        finally:
            lock.release()


def _warm_up_name(loop: WarmUp) -> str:
    """The examples are known by their tokens, so neither the rewards nor the evaluation plays a part."""
    facts, spec = loop.folder.facts, loop.spec
    deciding: list[object] = [spec.train, spec.settings, spec.lora, spec.float32_head, loop.worked.order.shuffle]
    deciding += [facts["fingerprints"].get(key) for key in ("model.name", "model.adapter", "supervised.data", TEMPLATE)]
    deciding += [*map(facts.get, FACTS), loop.evaluator.sampling.stop_token_ids, len(loop.learner.actors), spec.model]
    deciding += [spec.vision] * bool(spec.vision)
    return f"warm-up-seed-{spec.train.seed}-{hashlib.sha256(repr(deciding).encode()).hexdigest()[:16]}"


def _name(loop: Loop) -> str:
    """A hash of all that can change the evaluation, if only in its last bits. The seed decides its samples."""
    folder, evaluator = loop.folder, loop.evaluator
    by_key = [*flatten(folder.settings), *folder.facts["fingerprints"].items()]
    settings = [(key, value) for key, value in by_key if not is_marked(key, ACT_LATER)]
    # The size of a training batch sets that of the engines' batches, and a reward may ask for the run's length.
    deciding: list[object] = [settings, evaluator.sampling, loop.sync.pool.spec, evaluator.scorer.total_steps]
    deciding += [*map(folder.facts.get, FACTS), loop.logging.samples_prompts]  # the saved samples are copied too
    if folder.is_supervised:
        deciding.append("before the warm-up")
    elif folder.settings["supervised"]:  # some settings of training have shaped the warm-up
        deciding += [getattr(loop.train, key) for key in SHARED_WITH_RL]
    if folder.secrets.written:  # their values must leave no trace, so they cannot be compared
        deciding.append(folder.path)
    return f"seed-{evaluator.seed}-{hashlib.sha256(repr(deciding).encode()).hexdigest()[:16]}"


def _copy_into(loop: Loop, kept: Path) -> bool:
    (logs := Logs(kept, loop.logs.secrets)).read(0)
    if not (rows := [row for row in logs.evaluations if row["step"] == 0]):
        return False
    say("The evaluation at step 0 is copied from an earlier run with the same model, settings and seed.")
    if (kept / PICTURES).is_dir():
        shutil.copytree(kept / PICTURES, loop.folder.path / "samples" / PICTURES, dirs_exist_ok=True)
    with (kept / SAMPLES).open("rb") as samples:
        loop.logs.add_evaluation(0, rows[0], map(json.loads, samples), logs.rates_at(0))
    loop.display.evaluation(0, rows[0])
    return True


def _keep(run: RunFolder, target: Path) -> None:
    """An evaluation in which a reward failed is not kept, as the cause may have passed."""
    row = run.logs.evaluations[-1]
    if any(value for key, value in row.items() if key.startswith("failed/")):
        return
    with atomic_folder(target) as folder:
        Logs(folder, run.secrets).add_evaluation(0, row, [], run.logs.rates_at(0))
        (folder / SAMPLES).touch()
        if (samples := run.path / "samples" / SAMPLES).exists():  # `logging.samples_prompts` may be 0
            shutil.copyfile(samples, folder / SAMPLES)
        if (pictures := run.path / "samples" / PICTURES).is_dir():
            shutil.copytree(pictures, folder / PICTURES)
