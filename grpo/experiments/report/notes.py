"""What a reader must know about the runs themselves. fairness.py has what their configs show."""

from collections.abc import Iterator, Mapping, Sequence

from grpo.experiments.report.controls import controls_of
from grpo.experiments.report.differences import differences, experiment
from grpo.experiments.report.statistics import CONFIDENCE, ENOUGH_SEEDS, Difference
from grpo.experiments.report.study import Arm, Study


def run_notes(study: Study) -> list[str]:
    notes = [note for arm in study.arms for note in _about(arm)]
    fingerprints = [run.facts.get("fingerprints", {}) for arm in study.arms for run in arm.counted]
    differing = differences(study.configs)
    for key in sorted({key for found in fingerprints for key in found}):
        is_expected = any(
            other.startswith((key.partition(".")[0], "model.name", "model.revision")) for other in differing
        )
        if len({found[key] for found in fingerprints if key in found}) > 1 and not is_expected:
            notes.append(f"{key} did not hold the same for all runs, although the settings are the same.")
    return notes


def _about(arm: Arm) -> Iterator[str]:
    if failed := [str(run.seed) for run in arm.runs if run.status == "failed"]:
        bias = " If its settings caused that, its other seeds flatter it." if arm.counted else ""
        yield f"{arm.name} failed with seed {', '.join(failed)}, which is left out.{bias}"
    if waiting := [str(run.seed) for run in arm.runs if run.status not in ("failed", "finished")]:
        effect = (
            "which is left out" if arm.finished else "so it is compared with nothing, and any figures are provisional"
        )
        yield f"{arm.name} has not finished seed {', '.join(waiting)}, {effect}."
    ends = {run: run.facts["model_step"] for run in arm.finished}
    if early := [f"seed {run.seed} at step {end}" for run, end in ends.items() if end < (run.planned_steps or 0)]:
        yield f"{arm.name} was ended early, and is measured where it ended: {', '.join(early)}."
    configs = [experiment(run.config) for run in arm.counted if run.config]
    if any(config != configs[0] for config in configs):
        yield f"The runs of {arm.name} differ in more than their seed. See their config.yaml."
    if any(entry.get("altered") for run in arm.counted for entry in run.facts.get("resumes", [])):
        yield f"A run of {arm.name} was resumed with --allow-changes, as another experiment. See its run.json."


def seed_notes(
    study: Study, final: Mapping[str, Mapping[str, Mapping[int, float]]], gaps: Sequence[Difference]
) -> list[str]:
    """`final` has each finished arm's figures, by metric and seed."""
    notes, seeds = [], {arm.name: {run.seed for run in arm.finished} for arm in study.arms}
    if any(0 < len(own) < ENOUGH_SEEDS for own in seeds.values()):
        notes.append(f"With fewer than {ENOUGH_SEEDS} seeds there are too few to tell a difference from noise.")
    for arm in (arm for arm in study.arms if arm.finished):
        if arm.baseline and not seeds[arm.name] & seeds[arm.baseline]:
            notes.append(f"{arm.name} and {arm.baseline} have no finished seed in common, so they cannot be paired.")
        for control in controls_of(arm, study.arms) if not arm.control else []:
            if control.finished and control.baseline != arm.name and not seeds[arm.name] & seeds[control.name]:
                notes.append(f"{arm.name} and the control {control.name} have no finished seed in common.")
        for key, values in final[arm.name].items():
            if len(values) < len(seeds[arm.name]):
                notes.append(f"Only {len(values)} of the seeds of {arm.name} have a figure for {key}.")
    judged = [gap for gap in gaps if gap.verdict != "identical"]
    if len(judged) > 1 and any(gap.verdict in ("higher", "lower") for gap in judged):
        notes.append(
            f"Each interval stands alone: where nothing differs, 1 comparison in {1 / (1 - CONFIDENCE):.0f} still "
            f"reads higher or lower, and there are {len(judged)} here."
        )
    return notes
