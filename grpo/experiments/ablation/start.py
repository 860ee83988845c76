"""The evaluation at step 0, which is made once and then copied by every run that would get the same result."""

import hashlib
import json
import shutil
import threading
from pathlib import Path

from grpo.config.keys import is_marked
from grpo.runs.files import atomic_folder, remove_partial_files
from grpo.runs.folder import RunFolder, flatten
from grpo.runs.logs import read_rows
from grpo.runs.terminal import say
from grpo.trainer import Trainer
from rewards.marks import Mark

EVALUATION, SAMPLES = "eval.jsonl", "eval-000000.jsonl"
ACT_LATER = Mark.TRAINING | Mark.DURATION | Mark.NOTHING  # if at all
FACTS = ("engine", "dtype", "versions", "hardware")


class StartEvaluations:
    """Keeps each evaluation in a folder that is named for all that decides it, so that it outlives a kill."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._locks: dict[str, threading.Lock] = {}
        remove_partial_files(folder)

    def provide(self, trainer: Trainer) -> None:
        """Gives a run that is about to begin its evaluation. If another is making the same one, it waits for that."""
        if trainer.state.step or not trainer.evaluator.is_due(0, is_last=False):
            return
        name = _name(trainer)
        lock = self._locks.setdefault(name, threading.Lock())
        while not lock.acquire(timeout=0.2):
            trainer.display.phase("waiting for the evaluation at step 0")
            trainer.interrupts.check()
        try:
            if not _copy_into(trainer, self.folder / name):
                trainer.save_and_evaluate()
                _keep(trainer.folder, self.folder / name)
        finally:
            lock.release()


def _name(trainer: Trainer) -> str:
    """A hash of all that can change the evaluation, if only in its last bits. The seed decides its samples."""
    folder, evaluator = trainer.folder, trainer.evaluator
    by_key = [*flatten(folder.settings), *folder.facts["fingerprints"].items()]
    settings = [(key, value) for key, value in by_key if not is_marked(key, ACT_LATER)]
    # The size of a training batch sets that of the engines' batches, and a reward may ask for the run's length.
    deciding: list[object] = [settings, evaluator.sampling, trainer.sync.pool.spec, evaluator.scorer.total_steps]
    deciding += [*map(folder.facts.get, FACTS), trainer.logging.samples_prompts]  # the saved samples are copied too
    if folder.secrets.written:  # their values must leave no trace, so they cannot be compared
        deciding.append(folder.path)
    return f"seed-{evaluator.seed}-{hashlib.sha256(repr(deciding).encode()).hexdigest()[:16]}"


def _copy_into(trainer: Trainer, kept: Path) -> bool:
    if not (rows := read_rows(kept / EVALUATION, 0)):
        return False
    say("The evaluation at step 0 is copied from an earlier run with the same model, settings and seed.")
    with (kept / SAMPLES).open("rb") as samples:
        trainer.logs.add_evaluation(0, rows[0], map(json.loads, samples))
    trainer.display.evaluation(0, rows[0])
    return True


def _keep(run: RunFolder, target: Path) -> None:
    """An evaluation in which a reward failed is not kept, as the cause may have passed."""
    (row,) = run.logs.evaluations
    if any(value for key, value in row.items() if key.startswith("failed/")):
        return
    with atomic_folder(target) as folder:
        shutil.copyfile(run.path / EVALUATION, folder / EVALUATION)
        (folder / SAMPLES).touch()
        if (samples := run.path / "samples" / SAMPLES).exists():  # `logging.samples_prompts` may be 0
            shutil.copyfile(samples, folder / SAMPLES)
