"""Pydantic's errors, reworded to name the key and the fix."""

import difflib
from collections.abc import Iterable, Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from grpo.config.keys import REWARD_KINDS, SOURCE_KEYS, all_keys, choices, without_positions
from grpo.config.other_trainers import EPOCHS, about_key, about_value


def explain(error: ValidationError) -> str:
    # A misspelt key comes first: it is often the reason why another is missing.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return "\n".join(_explain(problem) for problem in problems)


def explain_flag(flag: str) -> str:
    """For a flag that the command lacks. TRL's scripts take their settings in that form."""
    key = flag.lstrip("-").replace("-", "_")
    answer = None if key in all_keys() else about_key(key)
    refusal = f"{flag} is no flag of this command: see --help. Write a setting as key=value, such as train.steps=50."
    return f"{refusal}\n{key}: {answer}" if answer else refusal


def nearest(word: str, options: Iterable[str]) -> str:
    return max(options, key=lambda option: difflib.SequenceMatcher(None, word.lower(), option).ratio())


def nearest_key(key: str) -> str:
    """Prefers a close name in the same section, then the same name in another, then whatever is closest."""
    section, dot, name = key.rpartition(".")
    parts = [known.rpartition(".") for known in all_keys()]
    siblings = [leaf for parent, _, leaf in parts if parent == without_positions(section)]
    if close := difflib.get_close_matches(name, siblings, n=1, cutoff=0.75):
        return section + dot + close[0]
    if elsewhere := ["".join(known) for known in parts if known[2] == name]:
        return nearest(key, elsewhere)
    if spelt_out := [leaf for leaf in siblings if name == "".join(word[0] for word in leaf.split("_"))]:
        return section + dot + spelt_out[0]
    return nearest(key, all_keys())


def _leaves(key: str, given: object) -> Iterator[str]:
    if isinstance(given, dict) and given:
        for name, value in given.items():
            yield from _leaves(f"{key}.{name}", value)
    else:
        yield key


def _suggestion(key: str) -> str:
    valid = nearest_key(key)
    return f"unknown key. The nearest valid one is {valid}." + f" {EPOCHS}" * (valid == "train.epochs")


def _explain_unknown(key: str, given: object) -> str:
    """A line for every key in it if any is another trainer's. A section that is only misspelt needs just one."""
    answers = {leaf: about_key(leaf) for leaf in _leaves(key, given)}
    if not any(answers.values()):
        answers = {f"{key}.{next(iter(given))}" if isinstance(given, dict) and given else key: None}
    own = " A setting of your own function or class goes under `settings`." * key.startswith("rewards.")
    return "\n".join(f"{leaf}: {answer or _suggestion(leaf)}{own}" for leaf, answer in answers.items())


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
        advice = about_value(key, given) or f"The nearest is {nearest(str(given), options)}."
        return f"{key}: {given!r} is not one of {', '.join(options)}. {advice}"
    if kind == "model_type":
        inner = [k.rpartition(".")[2] for k in all_keys() if k.rpartition(".")[0] == without_positions(key)]
        return f"{key}: got {given!r}, but this is a section, with the keys {', '.join(inner)}."
    hint = f" {field.description}" if field and field.description else ""
    return f"{key}: {problem['msg'].replace('Input ', '', 1)}, but is {given!r}.{hint}"
