"""How much of an arm's gain is beyond that of a control, which was trained on a reward that is blind to the answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from grpo.experiments.report.measures import BySeed
from grpo.experiments.report.statistics import Difference, paired
from grpo.experiments.report.study import Arm, differences
from grpo.runs.logs import key_in

COMPARED = ("pass@1", "reward/mean")
ROUNDING = 1e-12  # gains that cancel over the seeds can leave this much, which is no gain to take a share of


@dataclass(frozen=True)
class BeyondControl:
    """All three differences are over the same seeds, so `beyond` is `gain` minus `control_gain`."""

    arm: str
    control: str  # an arm's name
    metric: str
    set: str | None
    gain: Difference  # the last evaluation minus that of step 0
    control_gain: Difference
    beyond: Difference
    share_beyond: float | None  # of the gain, if that is positive


def beyond_controls(
    arms: Sequence[Arm], sets: Sequence[str], start: Mapping[str, BySeed], end: Mapping[str, BySeed]
) -> Iterator[BeyondControl]:
    """`start` and `end` have each arm's figures, by its name."""

    def gains(arm: Arm, key: str) -> dict[int, float]:
        before, after = start[arm.name].get(key, {}), end[arm.name].get(key, {})
        return {seed: after[seed] - before[seed] for seed in after if seed in before}

    keys = {key_in(name, key): name for name in (None, *sets) for key in COMPARED}
    for arm in (arm for arm in arms if arm.finished and not arm.control):
        for control in (control for control in controls_of(arm, arms) if control.finished):
            for key, name in keys.items():
                ours, theirs = gains(arm, key), gains(control, key)
                zero = dict.fromkeys(ours.keys() & theirs.keys(), 0.0)
                gain, control_gain, beyond = paired(ours, zero), paired(theirs, zero), paired(ours, theirs)
                if gain and control_gain and beyond:
                    share = beyond.mean / gain.mean if gain.mean > ROUNDING else None
                    yield BeyondControl(arm.name, control.name, key, name, gain, control_gain, beyond, share)


def controls_of(arm: Arm, arms: Sequence[Arm]) -> list[Arm]:
    """One of each kind, from the arm's own point of the grid. Of several, it is the one most like the arm."""

    def fits(control: Arm) -> bool:
        is_foreign = arm.ablation and control.ablation and arm.ablation != control.ablation
        return not is_foreign and all(arm.grid.get(key, value) == value for key, value in control.grid.items())

    def distance(control: Arm) -> int:
        return len(differences({each.name: each.config for each in (arm, control) if each.config}))

    fitting = [control for control in arms if control.control and fits(control)]
    kinds = dict.fromkeys(control.control for control in fitting)
    return [min((control for control in fitting if control.control == kind), key=distance) for kind in kinds]
