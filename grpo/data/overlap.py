"""Tells which rows are the same problem: to split a source, and to find the training rows that are evaluated on."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from grpo.data.options import PLACEHOLDERS
from grpo.data.pictures import Picture
from grpo.data.problems import Problem, shown_prompt, texts
from grpo.data.template import template_columns
from rewards.environments.records import Description
from rewards.image_marks import MARK
from rewards.records import find_column

_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
RESULT_COLUMNS = ("pass_rate", "samples")  # which `grpo eval --out` adds to a row
BOOKKEEPING = ("id", "idx", "index", "uid", "uuid", "split", "source")  # these differ between two copies of a task


def fingerprint(problem: Problem, by: str) -> bytes:
    """Hashes a prompt without its case, spacing and system message or, `by` numbers, only its numbers and images."""
    content = (
        problem.content if problem.layout.prompt_field or problem.layout.is_templated else repr(_own_columns(problem))
    )
    asked = [m for m in content if m["role"] != "system"] if isinstance(content, list) else content
    text = _plain(" ".join(texts(asked)))
    if options := problem.layout.options.fields and problem.layout.options.labelled(problem.cells):
        text += " ".join(["", *sorted(options.values())]).casefold()
    return _digest(text, by)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _digest(text: str, by: str) -> bytes:
    """Where the images stand in the text plays no part."""
    if images := "".join(MARK.findall(text)):
        text = _plain(MARK.sub(" ", text))
    if by == "numbers" and (numbers := _NUMBER.findall(text)):
        text = repr(sorted(float(number.replace(",", "")) for number in numbers))
    return hashlib.blake2b((text + images).encode(), digest_size=12).digest()


def evaluated_rows(train: Sequence[Problem], held_out: Sequence[Problem], by: str) -> list[Problem]:
    """Those of one source's training rows that set the same task as a row of one evaluation source.

    That takes the same prompt, and the same values in the columns that a template shows or an environment reads.
    """
    named = sorted(_named_columns(train[0]) & _named_columns(held_out[0]))
    if all(_environment(rows[0]).reads_row for rows in (train, held_out)):
        shared = (name for name in _own_columns(train[0]) if find_column(name, held_out[0].layout.columns))
        prompt = (train[0].layout.prompt_field or ())[:1]
        named += [name for name in shared if name not in prompt and name.casefold() not in BOOKKEEPING]

    def task(problem: Problem) -> tuple[bytes, str]:
        # Without a prompt, the columns that the environment reads are all of the task.
        return fingerprint(problem, by) if problem.content or not named else b"", _values(problem, named)

    evaluated, trained = defaultdict(list), defaultdict(list)
    for problem in held_out:
        evaluated[task(problem)].append(problem)
    for problem in train:
        if (found := task(problem)) in evaluated:
            trained[found].append(problem)
    played = train[0].layout.environment
    if played and played.settings.may_set_the_task and [len(rows) for rows in trained.values()] == [len(train)] != [1]:
        return []  # the rows only count the episodes, and the environment draws each task itself
    return [problem for found, rows in trained.items() for problem in _without_other_systems(rows, evaluated[found])]


def asks_held_out(held_out: Sequence[Problem], by: str) -> Callable[[Problem], bool]:
    """A test of whether a worked example's question is one of that source's, as in its row or as the model is shown it.

    An example may have other columns than those rows. So columns count only where the prompt does not tell the task.
    """
    first, played, groups = held_out[0], held_out[0].layout.environment, defaultdict(list)
    own = [name for name in _own_columns(first) if name.casefold() not in BOOKKEEPING]
    named = sorted(
        {*_named_columns(first), *own * _environment(first).reads_row} - set(first.layout.prompt_field or ())
    )
    for problem in held_out:
        for key in {fingerprint(problem, by), _as_shown(problem, by)}:
            groups[key].append(problem)

    def is_among(question: Problem, rows: list[Problem]) -> bool:
        if len({_values(row, named) for row in rows}) == 1:  # unless the rows only count an environment's episodes
            return not (played and played.settings.may_set_the_task and len(rows) == len(held_out) > 1)
        layout = question.layout
        known = [
            name for name in named if find_column(name, layout.columns) or (name == "answer" and layout.answer_field)
        ]
        return bool(known) and _values(question, known) in {_values(row, known) for row in rows}

    return lambda question: any(
        is_among(question, groups[key]) for key in {fingerprint(question, by), _as_shown(question, by)} if key in groups
    )


def _as_shown(problem: Problem, by: str) -> bytes:
    """The fingerprint with the prompt template and the options written out."""
    content = problem.content
    asked = texts([m for m in content if m["role"] != "system"] if isinstance(content, list) else content)
    if not (problem.layout.prompt_field and asked):
        return fingerprint(problem, by)
    return _digest(_plain(" ".join([*asked[:-1], shown_prompt(asked[-1], problem)])), by)


def _without_other_systems(trained: list[Problem], evaluated: list[Problem]) -> list[Problem]:
    """Among rows with one prompt, the system message counts only if their golds show that it sets the task."""

    def system(problem: Problem) -> str:
        messages = problem.content if isinstance(problem.content, list) else []
        return _spelled([message["content"] for message in messages if message["role"] == "system"])

    sides = [{system(p) if p.answer is None else _spelled(p.answer) for p in rows} for rows in (trained, evaluated)]
    short, long = sorted((min(side).casefold() for side in sides), key=len)  # one may be a worked solution
    has_golds = trained[0].answer is not None and evaluated[0].answer is not None
    if all(len(side) == 1 for side in sides) and (short in long or not has_golds):
        return trained
    systems = set(map(system, evaluated))
    return [problem for problem in trained if system(problem) in systems]


def _environment(problem: Problem) -> Description:
    played = problem.layout.environment
    return played.description if played else Description("own", [], False, False)


def _named_columns(problem: Problem) -> set[str]:
    layout = problem.layout
    names = set() if layout.is_templated else template_columns(layout.source.prompt_template or "")
    names -= {*PLACEHOLDERS, *layout.options.columns} if layout.options.fields else set()  # the fingerprint has them
    names |= set(_environment(problem).reads)
    prompts = ["prompt", *(layout.prompt_field or ())[:1]]
    return {name.casefold() for name in names if not find_column(name, prompts)}


def _own_columns(problem: Problem) -> dict[str, Any]:
    is_rated = all(name in problem.layout.columns for name in RESULT_COLUMNS)
    return {name: cell for name, cell in problem.columns.items() if not (is_rated and name in RESULT_COLUMNS)}


def _values(problem: Problem, names: Sequence[str]) -> str:
    cells = (problem.answer if n == "answer" else problem.cells.get(find_column(n, problem.cells) or "") for n in names)
    return "\n".join(map(_spelled, cells))


def _name(value: Any) -> str:
    return value.digest if isinstance(value, Picture) else str(value)


def _spelled(value: Any) -> str:
    """The same for the 3 of a JSONL file and the "3" of a CSV file."""
    if isinstance(value, dict):  # such as verl's extra_info
        value = {name: item for name, item in value.items() if name not in BOOKKEEPING}
    text = value if isinstance(value, str) else json.dumps(value, default=_name, skipkeys=True, ensure_ascii=False)
    return " ".join(text.split())
