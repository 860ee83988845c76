"""When a run saves, and which checkpoints it keeps."""

import logging
import shutil
import time
from pathlib import Path

from grpo.errors import InputError
from grpo.learner.group import LearnerGroup
from grpo.preflight.plan import Plan
from grpo.runs.checkpoints import RunState
from grpo.runs.files import atomic_folder, nearest_existing
from grpo.runs.folder import RunFolder

logger = logging.getLogger(__name__)


class Saver:
    def __init__(self, plan: Plan, learner: LearnerGroup, folder: RunFolder) -> None:
        self.plan, self.learner, self.folder = plan, learner, folder
        self.settings, self.checkpoints = plan.config.checkpoint, folder.checkpoints

    def save(self, state: RunState) -> None:
        """Unless that step has a checkpoint already. Older ones go only when this one is whole."""
        if state.step and state.step not in self.checkpoints.steps():
            start = time.perf_counter()
            self.folder.logs.flush()
            self.checkpoints.save(state, self._write)
            self.folder.count_seconds("save", start)
        self.checkpoints.prune(self.settings.keep, self._best(self.checkpoints.steps()))

    def keep_if_best(self, state: RunState) -> None:
        if state.step in self._best([*self.checkpoints.steps(), state.step]):
            self.save(state)

    def save_model(self, step: int) -> None:
        # A copy and not a link, so that editing the model cannot damage the checkpoint.
        with atomic_folder(self.folder.path / "model") as folder:
            shutil.copytree(self.checkpoints.path(step) / "model", folder, dirs_exist_ok=True)
        self.folder.update(model_step=step)

    def _write(self, folder: Path) -> None:
        self.learner.run("save", str(folder))
        self.plan.model.save_beside_weights(folder / "model")

    def _best(self, steps: list[int]) -> list[int]:
        """The best evaluated one of the steps, and the earliest of equals, if the best is to be kept."""
        metric = self.settings.keep_best
        rows = [row for row in self.folder.logs.evaluations if metric and row["step"] and row["step"] in steps]
        values = {row["step"]: row[metric] for row in rows if metric and row.get(metric) is not None}
        return [max(values, key=values.__getitem__)] if values else []


def check_disk(plan: Plan, folder: RunFolder) -> None:
    """Refuses a run that could never save, and warns of one that will run out of room."""
    config = plan.config
    model = 4 * (plan.shape.trained if config.lora.rank else plan.model.count_parameters())
    each = model * (3 + bool(config.algorithm.reference.refresh_every))  # with Adam's two moments
    saves = config.train.steps // (config.checkpoint.every or config.train.steps + 1) + 1
    most = min(config.checkpoint.keep + 1, saves) + bool(config.checkpoint.keep_best)
    needed = max(most - len(folder.checkpoints.steps()), 1) * each + model
    free = shutil.disk_usage(nearest_existing(folder.path)).free
    sizes = f"{folder.path} has {free / 1e9:.3g} GB free, and a checkpoint takes {each / 1e9:.3g} GB"
    if free < each and not folder.checkpoints.steps():  # or else pruning may make room
        raise InputError(f"output_dir: {sizes}. Free some space, or choose another folder.")
    if free < needed:
        logger.warning(f"{sizes}. The run will need {needed / 1e9:.3g} GB: free some space, or lower checkpoint.keep.")
