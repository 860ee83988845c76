"""reasoning-gym's generated tasks."""

import contextlib
import difflib
import sys
from typing import Any

from grpo.data.tables import Table, make_table
from grpo.errors import InputError

SIZES = {False: 2000, True: 200}  # by whether it is held out
# Problem i is made from seed + i, so the two ranges are far apart.
SEEDS = {False: 1, True: 10**9}


def read_gym(task: str, settings: dict[str, Any], held_out: bool) -> Table:
    try:
        import reasoning_gym
    except ModuleNotFoundError as error:
        raise InputError(
            "reasoning-gym's tasks need the optional package: pip install reasoning-gym==0.1.25"
        ) from error
    if task not in (tasks := reasoning_gym.factory.DATASETS):
        nearest = ", ".join(difflib.get_close_matches(task, tasks, n=3, cutoff=0))
        raise InputError(f"reasoning-gym has no task {task!r}. The nearest are: {nearest}.")
    settings = {"size": SIZES[held_out], "seed": SEEDS[held_out], **settings}
    try:
        with contextlib.redirect_stdout(sys.stderr):
            entries = list(reasoning_gym.create_dataset(task, **settings))
    except (TypeError, ValueError, AssertionError) as error:
        known = ", ".join(tasks[task][1].__dataclass_fields__)
        raise InputError(f"reasoning-gym cannot make {task}: {error}. Its settings are: {known}.") from error
    # A verifier may depend on the task's settings, such as a precision.
    rows = ({**entry, "task_settings": {} if task == "composite" else settings} for entry in entries)
    return make_table(f"reasoning-gym:{task}" + " (held out)" * held_out, "row", enumerate(rows, start=1))
