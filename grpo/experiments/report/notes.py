"""The caveats that a report prints: settings that make a comparison unfair, and runs or seeds that are missing."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from grpo.config.keys import is_marked
from grpo.config.schema import Config
from grpo.experiments.report.statistics import CONFIDENCE, ENOUGH_SEEDS, Difference
from grpo.experiments.report.study import (
    Arm,
    Run,
    Study,
    controls_of,
    differences,
    effective_settings,
    experiment_settings,
)
from grpo.runs.resume import mended_rewards
from grpo.types import UNSCORED
from rewards.marks import Mark

# What it means for a comparison if the arms differ in these keys. The first pattern that matches counts.
CONSEQUENCES = {
    r"model\.(name|adapter|revision)": "they do not start from the same weights",
    r"supervised\.(?!weight)": "their supervised training does not lead to the same weights",
    r"model\.reference": "their KL is not measured from the same reference",
    r"eval\.|data\.(eval|hold_out_by)|rollout\.stop": "they are not evaluated in the same way",
    r"data\.|train\.prompts_per_step|algorithm\.dynamic_sampling\.enabled": "they do not see the same prompts",
    r"rewards\.": "their rewards are not the same yardstick",
    r"teacher\.(name|revision)": "their KL to the teacher cannot be compared",
    r"train\.(steps|passes)|rollout\.group_size": "they are compared after different amounts of training",
    r"train\.(epochs|minibatches)": "they make different numbers of updates",
}
MOST_KEYS = 4


def fairness_notes(configs: Mapping[str, Config]) -> list[str]:
    """The notes that follow from the arms' configs alone, so they can be shown before any run starts."""
    causes, notes = defaultdict(list), []
    for key in differences(configs):
        if consequence := next((text for pattern, text in CONSEQUENCES.items() if re.match(pattern, key)), None):
            causes[consequence].append(key)
    for consequence, keys in causes.items():
        more = " and more" if len(keys) > MOST_KEYS else ""
        notes.append(f"The arms differ in {', '.join(keys[:MOST_KEYS])}{more}, so {consequence}.")
    # A control has the baseline's β, and is not there to be compared by it.
    effects = {name: beta_effects(c) for name, c in configs.items() if c.algorithm.kl.term != "none" and not c.control}
    meanings = defaultdict(list)
    for name, own in effects.items():
        special = [effect for effect in own if not all(effect in other for other in effects.values())]
        meanings[f"it {' and '.join(special)}" if special else "that is not so"].append(name)
    if len(meanings) > 1:
        cases = "; ".join(f"in {' and '.join(names)}, {meaning}" for meaning, names in sorted(meanings.items()))
        notes.append(
            f"β does not mean the same in these arms: {cases}. Compare them by reward against KL, or give each "
            "algorithm.baseline=leave-one-out, algorithm.scale=none and algorithm.aggregation=constant."
        )
    return notes + _measurement_notes(configs) + _duplicate_notes(configs)


def beta_effects(config: Config) -> list[str]:
    """Lists the ways in which this config changes what the KL coefficient β does. docs/kl.md derives each."""
    algorithm, k = config.algorithm, config.rollout.group_size
    kl, parts = algorithm.kl, []
    if kl.term == "k1-as-loss":
        parts.append("multiplies a term that pulls towards nothing")
    if not isinstance(kl.term, str):
        parts.append(f"multiplies the estimator {kl.term}")
    if algorithm.advantage:
        parts.append(
            f"{'passes through' if algorithm.kl_before_baseline else 'is weighed against'} {algorithm.advantage}"
        )
    elif algorithm.baseline == "pass-at-k":
        parts.append(f"is weighed against the best of {algorithm.pass_k} samples")
    elif algorithm.baseline == "group-mean" and k > 1 and not (algorithm.kl_before_baseline or algorithm.whiten):
        parts.append(f"acts as β·{k}/{k - 1}")
    scales = {  # the divisor, and where the KL penalty alone makes it
        "group": ("each group's reward deviation", "a group's rewards are equal"),
        "batch": ("each batch's reward deviation", "a batch's rewards are equal"),
        "mean": ("each group's mean reward", "a group's rewards are zero"),
        "pass-at-k": (f"the deviation of each group's best of {algorithm.pass_k}", "a group's best rewards are equal"),
    }
    if algorithm.scale != "none":
        divisor, where = scales[algorithm.scale]
        parts.append(f"cancels where {where}" if algorithm.kl_before_baseline else f"is multiplied by {divisor}")
    if algorithm.separate_rewards and algorithm.scale != "none":
        parts.append("is weighed against rewards that are scaled apart")
    if algorithm.whiten:
        parts.append("is multiplied by the deviation of each batch's advantages")
    if algorithm.aggregation != "constant":
        parts.append(f"is bent by {algorithm.aggregation} aggregation")
    if kl.schedule != "constant":
        parts.append(f"follows the {kl.schedule} schedule")
    if algorithm.reference.refresh_every:
        parts.append("pulls towards a moving reference")
    return parts


def _measurement_notes(configs: Mapping[str, Config]) -> list[str]:
    checks = {
        "No held-out prompts: only training samples are measured. Set data.eval or data.eval_fraction": lambda c: (
            not (c.data.eval or c.data.eval_fraction)
        ),
        "Evaluation is greedy or cuts the distribution, so its KL is that along those samples, and not the "
        "policy's": lambda c: c.eval.drift and (c.eval.temperature == 0 or c.eval_top_p < 1 or c.eval_top_k > 0),
        "The KL on training samples is to a moving reference. The held-out KL is to the original": lambda c: (
            c.algorithm.reference.refresh_every
        ),
    }
    found = {text: [name for name, config in configs.items() if applies(config)] for text, applies in checks.items()}
    return [
        f"{text}." if len(names) == len(configs) else f"{text} ({', '.join(names)})."
        for text, names in found.items()
        if names
    ]


def _duplicate_notes(configs: Mapping[str, Config]) -> list[str]:
    groups = defaultdict(list)
    for name, config in configs.items():
        groups[repr(effective_settings(config))].append(name)
    return [f"{' and '.join(names)} have in effect the same settings." for names in groups.values() if len(names) > 1]


def run_notes(study: Study) -> list[str]:
    """The notes on runs that failed, are unfinished, or did not read the same files."""
    notes = [
        f"The base was trained once for each seed up to step {step}, and the arms go on from there. The figures up to "
        "that step are the base's, and the KL is still to the original reference."
        for step in sorted({run.fork_at for run in study.runs if not _is_from_checkpoint(run)} - {0})
    ]
    notes += [note for arm in study.arms for note in _arm_notes(arm)]
    fingerprints = [run.facts.get("fingerprints", {}) for arm in study.arms for run in arm.counted]
    differing = differences(study.configs)
    for key in sorted({key for found in fingerprints for key in found}):
        is_expected = any(
            other.startswith((key.partition(".")[0], "model.name", "model.revision")) for other in differing
        )
        if len({found[key] for found in fingerprints if key in found}) > 1 and not is_expected:
            notes.append(f"{key} did not hold the same for all runs, although the settings are the same.")
    return notes + _pass_notes([run for arm in study.arms for run in arm.counted if run.evaluations])


def _is_from_checkpoint(run: Run) -> bool:
    return "checkpoint" in run.facts.get("fork", {})


def _pass_notes(runs: Sequence[Run]) -> list[str]:
    def deciders(run: Run, config: Config) -> list[str]:
        if "pass_rewards" in run.facts:
            return [label for labels in run.facts["pass_rewards"].values() for label in labels]
        return [config.eval.pass_reward or f"the first reward, {config.rewards[0].title}"]

    several = [
        (run, run.config)
        for run in runs
        if run.config and len(run.config.rewards) + bool(run.config.environments) > 1 and run.config.rewards
    ]
    named = dict.fromkeys(", ".join(dict.fromkeys(deciders(*each))) for each in several)
    notes = [f"pass@k goes by {' in some runs, and in others by '.join(filter(None, named))}."] if any(named) else []
    if unscored := sum(run.evaluations[-1].get(UNSCORED, 0) for run in runs):
        notes.append(f"pass@k leaves out {unscored:,} samples of the last evaluations, which an outage left unscored.")
    if len({"pass_rewards" in run.facts for run in runs if run.config and mended_rewards(run.config)}) > 1:
        notes.append("Some runs are from a version with other rules for scoring. CHANGELOG.md says which have changed.")
    return notes


def _arm_notes(arm: Arm) -> Iterator[str]:
    if failed := [str(run.seed) for run in arm.runs if run.status == "failed"]:
        bias = " If its settings caused that, its other seeds flatter it." if arm.counted else ""
        yield f"{arm.name} failed with seed {', '.join(failed)}, which is left out.{bias}"
    if waiting := [str(run.seed) for run in arm.runs if run.status not in ("failed", "finished")]:
        effect = (
            "which is left out" if arm.finished else "so it is compared with nothing, and any figures are provisional"
        )
        yield f"{arm.name} has not finished seed {', '.join(waiting)}, {effect}."
    if early := [f"seed {run.seed} at step {run.early_end}" for run in arm.runs if run.early_end]:
        yield f"{arm.name} was ended early, and is measured where it ended: {', '.join(early)}."
    configs = [experiment_settings(run.config) for run in arm.counted if run.config]
    if any(config != configs[0] for config in configs):
        yield f"The runs of {arm.name} differ in more than their seed. See their config.yaml."
    for step in sorted({run.fork_at for run in arm.runs if _is_from_checkpoint(run)}):
        yield f"{arm.name} goes on from another run's checkpoint at step {step}. Figures up to there are that run's."
    changes = (key for run in arm.counted for key in run.facts.get("fork", {}).get("changes", []))
    if key := next((key for key in changes if is_marked(key, Mark.EXPERIMENT)), None):
        yield f"{arm.name} changes {key} at the fork, so its figures before and after are not measured alike."
    if any(entry.get("altered") for run in arm.counted for entry in run.facts.get("resumes", [])):
        yield f"A run of {arm.name} was altered by a resume. Its run.json says how."


def seed_notes(
    study: Study, final: Mapping[str, Mapping[str, Mapping[int, float]]], gaps: Sequence[Difference]
) -> list[str]:
    """The notes on how far the seeds support a comparison. `final` has the last values, by arm, metric and seed."""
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
