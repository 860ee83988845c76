"""Rewords pydantic's validation errors, so that each names the key and says what to write.

An unknown key may be a misspelling, or a setting of TRL's or verl's. Those trainers' keys are looked up first, because
the key of ours that is spelt most like one often means something else. Their keys are explained, and never accepted.
The explanations are in trl_keys.yaml and verl_keys.yaml, which are read only when there is an error to explain.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from grpo.config.keys import REWARD_KINDS, SOURCE_KEYS, all_keys, choices, description, without_positions
from grpo.config.yaml_text import read_yaml
from rewards.secret_fields import leaves

EPOCHS = (
    "For passes over the data, write train.passes in place of train.steps. train.epochs repeats the updates on each "
    "batch, which changes the algorithm."
)
# TRL's mappings whose keys are settings in their own right, and so are answered one by one.
_TRL_GROUPS = ("peft_config", "model_init_kwargs", "generation_kwargs")
# Only verl has these sections, so a key under one is never taken for a misspelling of ours.
_VERL_SECTIONS = ("actor_rollout_ref", "trainer", "custom_reward_function", "reward_model", "ray_init", "ray_kwargs")
# Under `eval`, a sampling setting is meant for evaluation.
_IN_EVAL = {"rollout.group_size": "eval.samples", "rollout.max_new_tokens": "eval.max_new_tokens"}

# For a key of ours: the settings of other trainers, each with those of its values that people give to our key.
_VALUES = {
    "algorithm.name": {
        "loss_type": "bnpo luspo vespo",
        "algorithm.adv_estimator": "gae reinforce_plus_plus grpo_passk",
    },
    "algorithm.baseline": {
        "algorithm.adv_estimator": "grpo rloo gae reinforce_plus_plus reinforce_plus_plus_baseline remax gdpo"
    },
    "algorithm.scale": {"scale_rewards": "True False"},
    "algorithm.aggregation": {
        "loss_type": "grpo dapo dr_grpo bnpo cispo sapo luspo vespo",
        "actor_rollout_ref.actor.loss_agg_mode": "seq-mean-token-mean seq-mean-token-sum seq-mean-token-sum-norm",
    },
    "algorithm.surrogate": {
        "actor_rollout_ref.actor.policy_loss.loss_mode": "vanilla gspo cispo gpg sapo dppo_tv dppo_kl"
    },
    "algorithm.kl.term": {"actor_rollout_ref.actor.kl_loss_type": "low_var_kl mse kl"},
    "algorithm.kl.schedule": {"algorithm.kl_ctrl.type": "fixed"},
    "algorithm.mismatch.correction": {
        "vllm_importance_sampling_mode": "token_truncate token_mask sequence_truncate sequence_mask",
        "vllm_importance_sampling_correction": "True False",
    },
    "rollout.engine": {"actor_rollout_ref.rollout.name": "hf sglang", "use_vllm": "True False"},
}


@dataclass(frozen=True)
class Answer:
    """What a user is told about one setting of another trainer."""

    trainer: str
    name: str
    counterpart: str | None
    note: str

    def __str__(self) -> str:
        verdict = f"Its counterpart is {self.counterpart}." if self.counterpart else "Here there is none."
        return f"{self.trainer}'s {self.name}. {verdict} {self.note}".rstrip()


@cache
def answers(trainer: str) -> dict[str, Answer]:
    """The answer for each dotted key of "TRL" or "verl"."""
    table = {}
    for place, text in leaves(read_yaml(Path(__file__).with_name(f"{trainer.lower()}_keys.yaml"))):
        *sections, names = map(str, place)
        counterpart, _, note = text.partition(". ")
        for name in names.split():
            key = ".".join([*sections, name])
            table[key] = Answer(trainer, key, None if counterpart == "none" else counterpart, note)
    return table


def explain(error: ValidationError) -> str:
    # A misspelt key comes first: it is often the reason why another is missing.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return "\n".join(_explain(problem) for problem in problems)


def explain_flag(flag: str) -> str:
    """The message for a flag that the command lacks. It may be a setting, as TRL's scripts take those as flags."""
    key = flag.lstrip("-").replace("-", "_")
    answer = None if key in all_keys() else _about_foreign_key(key)
    refusal = f"{flag} is no flag of this command: see --help. Write a setting as key=value, such as train.steps=50."
    return f"{refusal}\n{key}: {answer}" if answer else refusal


def nearest(word: str, options: Iterable[str]) -> str:
    return max(options, key=lambda option: difflib.SequenceMatcher(None, word.lower(), option).ratio())


def _explain(problem: ErrorDetails) -> str:
    key, given, kind = ".".join(map(str, problem["loc"])), problem["input"], problem["type"]
    field = all_keys().get(without_positions(key))
    if kind == "extra_forbidden" and field and key.startswith("rewards."):
        owners = [name for name, settings in REWARD_KINDS.items() if problem["loc"][-1] in settings.model_fields]
        return f"{key}: this is a setting of {' and '.join(owners)} rewards only. Remove it."
    if kind == "extra_forbidden" and field:
        return f"{key}: in a file or a mapping, keys are nested. Dotted keys are for overrides."
    if kind == "extra_forbidden":
        return _explain_unknown(key, given)
    if kind == "missing":
        inner = [k for k, f in all_keys().items() if k.rpartition(".")[0] == key and f.is_required()]
        inner = [] if key in ("rewards", *SOURCE_KEYS) else inner
        return f"{(inner or [key])[0]}: required, and not given."
    if kind == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"{reason}." if reason.startswith(f"{key}.") or not key else f"{key}: {reason}."
    if kind == "literal_error" and field:
        options = choices(field)
        advice = _about_foreign_value(key, given) or f"The nearest is {nearest(str(given), options)}."
        advice += " A function of your own is written file.py:name." if "file.py:name" in description(field) else ""
        return f"{key}: {given!r} is not one of {', '.join(options)}. {advice}"
    if kind == "model_type":
        inner = [k.rpartition(".")[2] for k in all_keys() if k.rpartition(".")[0] == without_positions(key)]
        return f"{key}: got {given!r}, but this is a section, with the keys {', '.join(inner)}."
    hint = f" {description(field)}" if field and field.description else ""
    hint = re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", hint)  # its links are for the config reference
    return f"{key}: {problem['msg'].replace('Input ', '', 1)}, but is {given!r}.{hint}"


def _explain_unknown(key: str, given: object) -> str:
    """If an unknown section has another trainer's keys, each gets a line. A misspelt section gets only one."""
    reasons = {leaf: _about_foreign_key(leaf) for leaf in _leaf_keys(key, given)}
    if not any(reasons.values()):
        reasons = {f"{key}.{next(iter(given))}" if isinstance(given, dict) and given else key: None}
    own = " A setting of your own function or class goes under `settings`." if key.startswith("rewards.") else ""
    return "\n".join(f"{leaf}: {reason or _suggestion(leaf)}{own}" for leaf, reason in reasons.items())


def _leaf_keys(key: str, given: object) -> Iterator[str]:
    if isinstance(given, dict) and given:
        for name, value in given.items():
            yield from _leaf_keys(f"{key}.{name}", value)
    else:
        yield key


def _suggestion(key: str) -> str:
    valid = _nearest_key(key)
    warning = f" {EPOCHS}" if valid == "train.epochs" else ""
    return f"unknown key. The nearest valid one is {valid}.{warning}"


def _nearest_key(key: str) -> str:
    """Prefers a close name in the same section, then the same name in another, then whatever is closest."""
    section, dot, name = key.rpartition(".")
    parts = [known.rpartition(".") for known in all_keys()]
    siblings = [leaf for parent, _, leaf in parts if parent == without_positions(section)]
    if close := difflib.get_close_matches(name, siblings, n=1, cutoff=0.75):
        return section + dot + close[0]
    if elsewhere := ["".join(known) for known in parts if known[2] == name]:
        return nearest(key, elsewhere)
    if abbreviated := [leaf for leaf in siblings if name == "".join(word[0] for word in leaf.split("_"))]:
        return section + dot + abbreviated[0]
    return nearest(key, all_keys())


def _about_foreign_value(key: str, value: object) -> str | None:
    """The explanation for a key of ours that was given another trainer's value, or None."""
    for setting, values in _VALUES.get(key, {}).items():
        if str(value) in values.split():
            return f"It is a value of {answers('TRL').get(setting) or answers('verl')[setting]}"
    return None


def _about_foreign_key(key: str) -> str | None:
    """The explanation for another trainer's key. It is None for any other key, which may be a misspelling."""
    key = key.lstrip("+")  # Hydra's mark for a key that is added
    parts = key.split(".")
    section, _, name = key.rpartition(".")
    # `optim` is a text in TRL, so as a section it is that of verl's actor.
    if answer := _verl(f"actor_rollout_ref.actor.{key}" if section == "optim" else key):
        return f"this is {answer}"
    if name in ("epochs", "num_epochs", "n_epochs"):
        return f"unknown key. {EPOCHS}"
    if parts[0] in _VERL_SECTIONS:
        return _in_verl_section(parts[0], key)
    if without_positions(section) not in all_keys() and _in_misspelt_section(section, name):
        return None
    if answer := _trl(parts) or _verl(f"actor_rollout_ref.{key}") or _verl_names().get(name):
        in_eval = _IN_EVAL.get(answer.counterpart or "") if section == "eval" else None
        return f"this is {answer}" + (f" For evaluation it is {in_eval}." if in_eval else "")
    # Our own names compete, so that a misspelling of one is never taken for TRL's.
    close = difflib.get_close_matches(name, [*answers("TRL"), *_our_names()], n=1, cutoff=0.9)
    return f"unknown key. It looks like {answers('TRL')[close[0]]}" if close and close[0] not in _our_names() else None


def _verl(key: str) -> Answer | None:
    """The answer for the key, or else for the innermost section that holds it."""
    while key and key not in answers("verl"):
        key = key.rpartition(".")[0]
    return answers("verl").get(key)


def _trl(parts: list[str]) -> Answer | None:
    """TRL's config is flat, so a name counts at any depth. `lora.dropout` is `lora_dropout` too."""
    trl = answers("TRL")
    if len(parts) > 1 and parts[-2] in _TRL_GROUPS:
        name = ".".join(parts[-2:])
        return trl.get(name) or trl.get(parts[-1]) or Answer("TRL", name, None, "")
    names = [*parts, "_".join(parts[-2:])]
    ours = next((n for n in range(len(parts), 0, -1) if without_positions(".".join(parts[:n])) in all_keys()), 0)
    return next((trl[name] for name in names[ours:] if name in trl), None)


def _in_verl_section(section: str, key: str) -> str:
    name = key.rpartition(".")[2]
    if key == f"trainer.{name}":  # people also give this name to our `train`, and to TRL's arguments
        if f"train.{name}" in all_keys():
            return f"`trainer` is a section of verl's. Write train.{name}."
        if name in answers("TRL"):
            return f"this is {answers('TRL')[name]}"
    return (
        f"`{section}` is a section of verl's, and among the known counterparts there is none for this key. "
        "docs/config.md lists every key of this trainer."
    )


def _in_misspelt_section(section: str, name: str) -> bool:
    """Whether it is a key of ours but for its section's spelling, as in `evl.temperature`."""
    sections = [parent for parent, _, leaf in (key.rpartition(".") for key in all_keys()) if parent and leaf == name]
    return bool(difflib.get_close_matches(section, sections, cutoff=0.75)) or (
        "eval" in sections and section.startswith("eval")
    )


@cache
def _our_names() -> frozenset[str]:
    return frozenset(key.rpartition(".")[2] for key in all_keys())


@cache
def _verl_names() -> dict[str, Answer]:
    """The last parts of verl's keys that say enough without their section, such as `total_epochs`."""
    names = {key.rpartition(".")[2]: answer for key, answer in reversed(answers("verl").items())}
    return {name: answer for name, answer in names.items() if "_" in name and name not in _our_names()}
