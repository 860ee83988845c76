"""Finds the rows whose task the model would not be shown: it is in other media, or in another column."""

import mimetypes
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from grpo.data.overlap import BOOKKEEPING, RESULT_COLUMNS
from grpo.data.problems import Problem, texts
from grpo.data.prompts import Prompt
from grpo.data.spool import Spooled
from grpo.data.template import template_columns
from grpo.errors import InputError
from rewards.builtin.final_answer import boxed_answer
from rewards.image_marks import MARK
from rewards.records import find_column
from rewards.scorer import Scorer

_MEDIA_COLUMN = re.compile(r"(?i)image|img|picture|photo|figure|diagram|screenshot|video|audio|^file_name$")
_PLACEHOLDER = re.compile(r"(?m)<image[ _]?\d>|<\|image(?:_pad|_\d)?\|>|^<image>|<image>$|!\[[^\]\n]*\]\(https?://")
_REPLY_COLUMN = re.compile(r"(?i)response|completion|output|generat|chosen|rejected|reply")
MANY = 10  # rows with one prompt, from which on that is taken for an instruction


def rows_with_media(problems: Sequence[Problem], scorer: Scorer) -> list[Problem]:
    """A column that an environment or a reward asks for, or that a template shows as text, is meant for those."""
    layout = problems[0].layout
    taken = [*template_columns(layout.source.prompt_template or ""), *(layout.answer_field or ())[:1]]
    taken += [name for signature in scorer.signatures(layout.rewards).values() for name in signature.wants]
    taken += layout.environment.description.reads if layout.environment else []
    first = {
        name: next((p.cells[name] for p in problems if p.cells.get(name) is not None), None) for name in layout.columns
    }
    columns = [name for name in layout.columns if _MEDIA_COLUMN.search(name) or _is_media(first[name], named=False)]
    columns = [name for name in columns if not find_column(name, taken) and layout.images]
    further = [name for name in columns if re.search(r"(?i)video|audio|\d$", name) and name != layout.image_column]

    def has_media(problem: Problem) -> bool:
        if problem.pictures:  # a column such as `image_path` only names them again
            return any(_is_media(problem.cells.get(name), named=True) for name in further)
        marked = any(_has_placeholder(text) for text in texts(problem.content) if "<" in text or "![" in text)
        marked = marked or any(map(MARK.search, texts(problem.content)))  # a saved sample, without its image
        return marked or any(_is_media(problem.cells.get(name), named=True) for name in columns)

    return list(filter(has_media, problems))


def _is_media(cell: Any, named: bool) -> bool:
    """In a column that is `named` for images, a link or a file is one. A container's image, as `python:3`, is not."""
    if isinstance(cell, list):
        return any(_is_media(item, named) for item in cell)
    if isinstance(cell, dict):
        is_feature = cell.keys() == {"bytes", "path"}  # as `datasets` stores an image
        return any(item if is_feature else _is_media(item, named) for item in cell.values())
    if not isinstance(cell, str):
        return (named and isinstance(cell, bytes | Spooled) and bool(cell)) or type(cell).__module__.startswith("PIL.")
    kind = mimetypes.guess_type(cell[:1000].strip("[]'\" "))[0] if named or cell.startswith("data:") else None
    is_file = kind is not None and kind.startswith(("image/", "video/", "audio/"))
    return is_file or (named and bool(re.match(r"https?://|[A-Za-z0-9+/]{80}|.*\.webp\W*$", cell)))


def _has_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text)) and "</image>" not in text and "```" not in text  # or it is about markup


def refuse_same_prompts(prompts: Sequence[Prompt], scorer: Scorer) -> None:
    """Refuses a source if most of its rows, or many with one prompt, read the same as a row that is another task."""
    layout = prompts[0].problem.layout
    played = layout.environment
    if played and (played.settings.may_set_the_task or played.description.reads or played.description.reads_row):
        return
    counts = Counter(hash(bytes(prompt.token_ids)) for prompt in prompts)
    groups: dict[tuple[bytes, str], list[Problem]] = defaultdict(list)
    for prompt in (prompt for prompt in prompts if counts[hash(bytes(prompt.token_ids))] > 1):
        groups[bytes(prompt.token_ids), str(prompt.problem.content)].append(prompt.problem)
    names = {name for signature in scorer.signatures(layout.rewards).values() for name in signature.wants}
    answer = {*(layout.answer_field or ())[:1]}
    golds = {find_column(name, layout.columns) or "" for name in names - {"prompt", "completion"}} - {""}
    golds |= answer if "answer" in names else set()
    differing, sizes = set[str](), [0]
    for group in groups.values():
        if found := _unseen_difference(group, golds, answer, is_all=len(group) == len(prompts)):
            differing, sizes = differing | found, [*sizes, len(group)]
    if 2 * sum(sizes) > len(prompts) or max(sizes) >= max(MANY, len(prompts) / MANY):
        raise InputError(
            f"{sum(sizes):,} rows of {layout.source.path} are different tasks with identical prompts. They differ in "
            f"{', '.join(f'`{name}`' for name in sorted(differing))}, which the model is not shown. Name the column "
            "with the question as data.prompt_field, or show it in data.prompt_template."
        )


def _unseen_difference(group: list[Problem], golds: set[str], answer: set[str], is_all: bool) -> set[str]:
    """The columns that make other tasks of rows with one prompt. A few right answers, or many replies, do not."""
    values = {name: {_final(problem.cells.get(name)) for problem in group} for name in group[0].layout.columns}
    found = {name for name in values if len(values[name]) > 1 and name not in RESULT_COLUMNS}
    worded = {name for name in found - golds if any(" " in text or not text.isascii() for text in values[name])}
    worded -= {name for name in worded if _REPLY_COLUMN.search(name)}
    found -= {name for name in found - worded if name.casefold() in BOOKKEEPING}
    if not golds:
        return worded if is_all or len(group) >= MANY else set()
    is_varied = any(len(values[name]) >= MANY for name in found & golds)
    return worded or found if found & golds and (worded or (is_all and (found != answer or is_varied))) else set()


def _final(cell: Any) -> str:
    """Two worked solutions with one result are the same gold."""
    text = str(cell)
    return (boxed_answer(text) or text.rpartition("####")[2]).strip()
