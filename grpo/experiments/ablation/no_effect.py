"""Refuses an ablation that would spend runs on a difference which has no effect, and then report "identical"."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import combinations

from grpo.config.idle import idle_settings
from grpo.errors import InputError
from grpo.experiments.ablation.runs import PlannedRun
from grpo.experiments.report.study import differences, effective_settings, lies_under


def check_effects(runs: Sequence[PlannedRun], begun: Collection[str]) -> None:
    """Two arms must differ at some point of the grid, and two of the grid's values in some arm.

    Those whose settings are the very same are taken to be meant so, as in a test of the noise. Arms that have
    `begun` may be finished.
    """
    pairs = defaultdict(list)  # by the two arms, or the two values, that they compare
    for a, b in combinations({run.arm: run for run in runs}.values(), 2):
        keys = [key for key in a.point.keys() & b.point.keys() if a.point[key] != b.point[key]]
        if a.of_arm != b.of_arm and not keys:
            pairs[a.of_arm, b.of_arm].append((a, b))
        elif a.of_arm == b.of_arm and len(keys) == 1:
            pairs[keys[0], repr((a.point[keys[0]], b.point[keys[0]]))].append((a, b))
    for compared in pairs.values():
        if any(a.arm in begun and b.arm in begun for a, b in compared):
            continue
        if all(effective_settings(a.config) == effective_settings(b.config) for a, b in compared):
            _refuse_unless_alike(*compared[0])


def _refuse_unless_alike(a: PlannedRun, b: PlannedRun) -> None:
    idle, keys = idle_settings(a.config) | idle_settings(b.config), differences({"a": a.config, "b": b.config})
    if reasons := [f"  {key} does nothing {idle[s]}." for key in keys for s in idle if lies_under(key, [s])]:
        raise InputError(
            f"The arms {a.arm} and {b.arm} would train alike, as they differ only in settings that have no effect:\n"
            + "\n".join(reasons)
            + "\nChange that, or remove one of the two."
        )
