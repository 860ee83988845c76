"""Finds the rows whose task the model would not be shown: it is in a picture, or in a column that is not the prompt."""

import mimetypes
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from grpo.data.overlap import BOOKKEEPING, RESULT_COLUMNS
from grpo.data.problems import Problem, texts
from grpo.data.prompts import Prompt
from grpo.data.template import template_columns
from grpo.errors import InputError
from rewards.builtin.final_answer import boxed_answer
from rewards.records import find_column
from rewards.scorer import Scorer

_MEDIA_COLUMN = re.compile(
    r"(?<![a-z])(?:image|img|picture|photo|figure|diagram|screenshot|video|audio)s?(?![a-z])", re.I
)
_PLACEHOLDER = re.compile(
    r"<image[ _]?\d>|<\|image(?:_pad|_\d)?\|>|^<(?:image|video)>|<(?:image|video)>$", re.MULTILINE
)
FEW_PROMPTS = 20  # rows for each prompt, from which on a prompt is taken for an instruction


def rows_with_media(problems: Sequence[Problem], scorer: Scorer) -> list[Problem]:
    """A column that an environment or a reward asks for, or that a template shows as text, is meant for those."""
    layout = problems[0].layout
    taken = [*template_columns(layout.source.prompt_template or ""), *(layout.answer_field or ())[:1]]
    taken += [name for signature in scorer.signatures(layout.rewards).values() for name in signature.wants]
    taken += scorer.environments[layout.environment].description.reads if layout.environment else []
    first = problems[0].cells
    columns = [name for name in layout.columns if _MEDIA_COLUMN.search(name) or _is_media(first.get(name), named=False)]
    columns = [name for name in columns if not find_column(name, taken)]

    def has_media(problem: Problem) -> bool:
        marked = any(
            "<" in text and _PLACEHOLDER.search(text) and "</image>" not in text for text in texts(problem.content)
        )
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
        return (named and isinstance(cell, bytes) and bool(cell)) or type(cell).__module__.startswith("PIL.")
    kind = mimetypes.guess_type(cell[:1000].strip("[]'\" "))[0] if named or cell.startswith("data:") else None
    is_file = kind is not None and kind.startswith(("image/", "video/", "audio/"))
    return is_file or (named and bool(re.match(r"https?://|[A-Za-z0-9+/]{80}|.*\.webp\W*$", cell)))


def refuse_same_prompts(prompts: Sequence[Prompt], scorer: Scorer) -> None:
    """Refuses a source in which most rows share what the model reads with a row that is another task."""
    layout = prompts[0].problem.layout
    played = scorer.environments.get(layout.environment or "")
    if played and (played.settings.factory or played.description.reads or played.description.reads_row):
        return
    if 4 * len({hash(bytes(prompt.token_ids)) for prompt in prompts}) > 3 * len(prompts):
        return
    groups: dict[tuple[bytes, str], list[Problem]] = defaultdict(list)
    for prompt in prompts:
        groups[bytes(prompt.token_ids), str(prompt.problem.content)].append(prompt.problem)
    signatures = scorer.signatures(layout.rewards).values()
    names = [name for signature in signatures for name in (*signature.wants, *signature.needs)]
    golds = {find_column(name, layout.columns) for name in names if name not in ("prompt", "completion")} - {None}
    answer = {*(layout.answer_field or ())[:1]}  # if it alone differs, the prompt has several right answers
    golds |= answer if "answer" in names else set()
    is_instruction = len(groups) == 1 or len(prompts) >= FEW_PROMPTS * len(groups)
    differing, rows = Counter[str](), 0
    for group in groups.values():
        found = {name for name in layout.columns if len({_final(p.cells.get(name)) for p in group}) > 1}
        found = {name for name in found if name.casefold() not in (*BOOKKEEPING, *RESULT_COLUMNS)}
        worded = {name for name in found - golds if any(" " in str(p.cells.get(name)) for p in group)}
        # Several replies to one prompt are one task, unless a reward's verdict shows that they are not.
        is_judged = found & golds and (is_instruction or (found - golds and any(s.gold for s in signatures)))
        if (is_judged and found != answer) or (worded and is_instruction and not golds):
            differing.update(worded or found)
            rows += len(group)
    if 2 * rows > len(prompts):
        raise InputError(
            f"{rows:,} rows of {layout.source.path} are different tasks with identical prompts. They differ in "
            f"{', '.join(f'`{name}`' for name in sorted(differing))}, which the model is not shown. Name the column "
            "with the question as data.prompt_field, or show it in data.prompt_template."
        )


def _final(cell: Any) -> str:
    """Two worked solutions with one result are the same gold."""
    text = str(cell)
    return (boxed_answer(text) or text.rpartition("####")[2]).strip()
