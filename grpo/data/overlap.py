"""Tells which rows are the same problem: to split a source, and to find the training rows that are evaluated on."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from grpo.data.problems import Problem, template_columns, texts
from rewards.records import find_column
from rewards.scorer import Scorer

_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
RESULT_COLUMNS = ("pass_rate", "samples")  # which `grpo eval --out` adds to a row


def fingerprint(problem: Problem, by: str) -> bytes:
    """Hashes a prompt without its case, spacing and system message or, `by` numbers, only its sorted numbers."""
    content = problem.content if problem.layout.prompt_field else repr(_own_columns(problem))
    asked = [m for m in content if m["role"] != "system"] if isinstance(content, list) else content
    text = " ".join(" ".join(texts(asked)).casefold().split())
    if by == "numbers" and (numbers := _NUMBER.findall(text)):
        text = repr(sorted(float(number.replace(",", "")) for number in numbers))
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def evaluated_rows(train: Sequence[Problem], held_out: Sequence[Problem], scorer: Scorer, by: str) -> list[Problem]:
    """Those of one source's training rows that set the same task as a row of one evaluation source.

    That takes the same prompt, and the same values in the columns that a template shows or an environment asks for.
    """
    named = sorted(_named_columns(train[0], scorer) & _named_columns(held_out[0], scorer))
    has_factory = all(_has_factory(rows[0], scorer) for rows in (train, held_out))
    shared = [name for name in _own_columns(train[0]) if find_column(name, held_out[0].layout.columns)]

    def key(problem: Problem) -> tuple[bytes, str]:
        # Without a prompt, the columns that the environment names are all of the task.
        return fingerprint(problem, by) if problem.layout.prompt_field or not named else b"", _values(problem, named)

    def context(problem: Problem) -> str:
        """What else may set the task: a system message, or any column of an environment that takes the whole row."""
        system = [m for m in problem.content if m["role"] == "system"] if isinstance(problem.content, list) else []
        return _spelled(texts(system)) + _values(problem, shared if has_factory and not named else [])

    def is_ambiguous(rows: Iterable[Problem]) -> bool:
        """Whether rows of one source show that their prompt alone does not tell the task."""
        return len({context(p) if has_factory or p.answer is None else _spelled(p.answer) for p in rows}) > 1

    evaluated, trained = defaultdict(list), defaultdict(list)
    for problem in held_out:
        evaluated[key(problem)].append(problem)
    for problem in train:
        if (found := key(problem)) in evaluated:
            trained[found].append(problem)
    if has_factory and not named and len({(key(p), context(p)) for p in (*train, *held_out)}) == 1:
        return []  # the rows only count the episodes, and the environment draws each task itself
    same = []
    for found, rows in trained.items():
        contexts = set(map(context, evaluated[found]))
        prompt_suffices = not (is_ambiguous(rows) or is_ambiguous(evaluated[found]))
        same += [problem for problem in rows if prompt_suffices or context(problem) in contexts]
    return same


def _has_factory(problem: Problem, scorer: Scorer) -> bool:
    return bool((key := problem.layout.environment) and scorer.environments[key].settings.factory)


def _named_columns(problem: Problem, scorer: Scorer) -> set[str]:
    layout = problem.layout
    names = template_columns(layout.source.prompt_template or "")
    names |= set(scorer.environments[layout.environment].description.reads if layout.environment else ())
    prompts = ["prompt", *(layout.prompt_field or ())[:1]]
    return {name.casefold() for name in names if not find_column(name, prompts)}


def _own_columns(problem: Problem) -> dict[str, Any]:
    is_rated = all(name in problem.layout.columns for name in RESULT_COLUMNS)
    return {name: cell for name, cell in problem.columns.items() if not (is_rated and name in RESULT_COLUMNS)}


def _values(problem: Problem, names: Sequence[str]) -> str:
    cells = (problem.answer if n == "answer" else problem.cells.get(find_column(n, problem.cells) or "") for n in names)
    return "\n".join(map(_spelled, cells))


def _spelled(value: Any) -> str:
    """The same for the 3 of a JSONL file and the "3" of a CSV file."""
    text = value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True, ensure_ascii=False)
    return " ".join(text.split())
