"""When a run saves, which checkpoints it keeps, and how its final model replaces an earlier one."""

import filecmp
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from grpo.config.sections import CheckpointSettings
from grpo.errors import logger
from grpo.runs.checkpoints import ADAPTER_FILE, RunState
from grpo.runs.files import flush, free_name, staging_folder
from grpo.runs.folder import RunFolder
from grpo.runs.outcome import best_of

WEIGHTS = r"(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"  # after the stem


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
        target = self.folder.path / "model"
        with staging_folder(target) as staged:
            # A copy and not a link, so that editing the model cannot damage the checkpoint.
            shutil.copytree(self.checkpoints.path(step) / "model", staged, dirs_exist_ok=True)
            for path in [*staged.rglob("*"), staged]:
                flush(path)
            if target.exists():
                _replace_model(staged, target)
            else:
                staged.rename(target)
        flush(self.folder.path)
        self.folder.update(model_step=step)

    def _best(self, steps: list[int]) -> list[int]:
        metric, folder = self.settings.keep_best, self.folder
        return [best.step for best in best_of(folder.logs.evaluations, folder.facts, metric, steps)] if metric else []


def _replace_model(staged: Path, target: Path) -> None:
    """Leaves the user's files where they are. The old weights go first, so that a kill cannot leave a mix of two."""
    stem = "adapter_model" if (staged / ADAPTER_FILE).exists() else "model"
    for path in [path for path in target.iterdir() if re.fullmatch(stem + WEIGHTS, path.name)]:
        path.unlink()
    for file in sorted(path for path in staged.rglob("*") if path.is_file()):
        place = target / file.relative_to(staged)
        place.parent.mkdir(exist_ok=True)
        if place.exists() and not filecmp.cmp(file, place, shallow=False):  # only the weights change in training
            kept = place.rename(free_name(place.with_name(f"{place.name}.before")))
            logger.warning(f"{place} is not what the run writes there, so it is kept as {kept.name}.")
        file.replace(place)
    flush(target)
