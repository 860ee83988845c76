"""What a reader must know before comparing the arms, as far as their configs show it."""

from collections import defaultdict
from collections.abc import Mapping

from grpo.config.schema import Config
from grpo.experiments.report.differences import differences, experiment

# What a difference in these keys takes away.
CONSEQUENCES = {
    "they do not start from the same weights": ("model.name",),
    "their KL is not measured from the same reference": ("model.reference",),
    "they do not see the same prompts": ("data.", "train.prompts_per_step", "algorithm.dynamic_sampling.enabled"),
    "their rewards are not the same yardstick": ("rewards.",),
    "they are not evaluated in the same way": ("eval.", "data.eval"),
    "they are compared after different amounts of training": ("train.steps", "rollout.group_size"),
}


def fairness_notes(configs: Mapping[str, Config]) -> list[str]:
    differing, notes = [key for key in differences(configs) if key != "eval.every"], []
    for consequence, keys in CONSEQUENCES.items():
        own = [key for key in differing if key.startswith(keys) and ("eval." in keys or "data.eval" not in key)]
        if own:
            notes.append(f"The arms differ in {', '.join(own[:4])}{' and more' * (len(own) > 4)}, so {consequence}.")
    meanings = defaultdict(list)
    for name, config in configs.items():
        if config.algorithm.kl.term != "none":
            meanings[beta_meaning(config)].append(name)
    if len(meanings) > 1:
        cases = "; ".join(f"in {' and '.join(names)}, {meaning}" for meaning, names in meanings.items())
        notes.append(
            f"β does not mean the same in these arms: {cases}. Compare them by reward against KL, or give each "
            "algorithm.baseline=leave-one-out, algorithm.scale=none and algorithm.aggregation=constant."
        )
    return notes + _measurement_notes(configs) + _twins(configs)


def beta_meaning(config: Config) -> str:
    """How the penalty weighs against the reward. docs/kl.md derives it."""
    algorithm, k = config.algorithm, config.rollout.group_size
    kl, parts = algorithm.kl, []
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
    return "it " + (" and ".join(parts) or "weighs the KL of a sequence against its reward")


def _measurement_notes(configs: Mapping[str, Config]) -> list[str]:
    checks = {
        "No held-out prompts: only training samples are measured. Set data.eval or data.eval_fraction": lambda c: (
            not (c.data.eval or c.data.eval_fraction)
        ),
        "Evaluation is greedy or cuts the distribution, so its KL is that along those samples, and not the "
        "policy's": lambda c: c.eval.drift and (c.eval.temperature == 0 or c.eval.top_p < 1 or c.eval.top_k > 0),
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
        idle = ["algorithm.name", *["algorithm.kl.beta"] * (config.algorithm.kl.term == "none")]
        groups[repr([item for item in experiment(config).items() if item[0] not in idle])].append(name)
    return [f"{' and '.join(names)} have in effect the same settings." for names in groups.values() if len(names) > 1]
