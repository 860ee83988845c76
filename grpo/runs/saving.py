"""When a run saves, and which checkpoints it keeps."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from grpo.config.schema import CheckpointSettings
from grpo.runs.checkpoints import RunState
from grpo.runs.files import atomic_folder
from grpo.runs.folder import RunFolder


class Saver:
    def __init__(self, settings: CheckpointSettings, folder: RunFolder, write: Callable[[Path], None]) -> None:
        """`write` puts the learner's files into the folder that it is given."""
        self.settings, self.folder, self.checkpoints, self.write = settings, folder, folder.checkpoints, write

    def is_due(self, step: int) -> bool:
        return self.settings.every > 0 and step % self.settings.every == 0

    def save(self, state: RunState) -> None:
        """Saves the step unless it has a checkpoint already. Older ones are removed only when this one is whole."""
        if state.step and state.step not in self.checkpoints.steps():
            start = time.perf_counter()
            self.folder.logs.flush()
            self.checkpoints.save(state, self.write)
            self.folder.count_seconds("save", start)
        self.prune()

    def prune(self) -> None:
        self.checkpoints.prune(self.settings.keep, self._best(self.checkpoints.steps()))

    def keep_if_best(self, state: RunState) -> None:
        if state.step in self._best([*self.checkpoints.steps(), state.step]):
            self.save(state)

    def save_model(self, step: int) -> None:
        # A copy and not a link, so that editing the model cannot damage the checkpoint.
        with atomic_folder(self.folder.path / "model") as folder:
            shutil.copytree(self.checkpoints.path(step) / "model", folder, dirs_exist_ok=True)
        self.folder.update(model_step=step)

    def _best(self, steps: list[int]) -> list[int]:
        """The step with the best evaluation, and the earliest of equals. Empty without `checkpoint.keep_best`."""
        metric = self.settings.keep_best
        rows = [row for row in self.folder.logs.evaluations if metric and row["step"] and row["step"] in steps]
        values = {row["step"]: row[metric] for row in rows if metric and row.get(metric) is not None}
        return [max(values, key=values.__getitem__)] if values else []
