"""What a reader must know before comparing the arms, as far as their configs show it."""

import re
from collections import defaultdict
from collections.abc import Mapping

from grpo.config.schema import Config
from grpo.experiments.report.differences import differences, experiment

# What a difference in these keys takes away. The first pattern that matches counts.
CONSEQUENCES = {
    r"model\.(name|adapter|revision)": "they do not start from the same weights",
    r"model\.reference": "their KL is not measured from the same reference",
    r"eval\.(?!every)|data\.(eval|hold_out_by)|rollout\.stop": "they are not evaluated in the same way",
    r"data\.|train\.prompts_per_step|algorithm\.dynamic_sampling\.enabled": "they do not see the same prompts",
    r"rewards\.": "their rewards are not the same yardstick",
    r"train\.(steps|passes)|rollout\.group_size": "they are compared after different amounts of training",
}
MOST_KEYS = 4


def fairness_notes(configs: Mapping[str, Config]) -> list[str]:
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
    return notes + _measurement_notes(configs) + _twins(configs)


def beta_effects(config: Config) -> list[str]:
    """What keeps β from simply weighing a sample's summed penalty against its reward. docs/kl.md derives each."""
    algorithm, k = config.algorithm, config.rollout.group_size
    kl, parts = algorithm.kl, []
    if kl.term == "k1-as-loss":
        parts.append("multiplies a term that pulls towards nothing")
    if kl.before_baseline and algorithm.scale != "none":
        parts.append(f"cancels where a {algorithm.scale}'s rewards are equal")
    if not kl.before_baseline and algorithm.baseline == "group-mean":
        parts.append(f"acts as β·{k}/{k - 1}")
    if not kl.before_baseline and algorithm.scale != "none":
        parts.append(f"is multiplied by each {algorithm.scale}'s reward deviation")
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


def _twins(configs: Mapping[str, Config]) -> list[str]:
    groups = defaultdict(list)
    for name, config in configs.items():
        idle = ("algorithm.name", "algorithm.kl.beta") if config.algorithm.kl.term == "none" else ("algorithm.name",)
        groups[repr([item for item in experiment(config).items() if item[0] not in idle])].append(name)
    return [f"{' and '.join(names)} have in effect the same settings." for names in groups.values() if len(names) > 1]
