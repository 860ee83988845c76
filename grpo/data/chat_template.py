"""A chat template of the user's own, and the variables that a template is given."""

import functools
import json
import reprlib
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from grpo.data.problems import Problem
from grpo.data.settings import DataSettings, check_template_kwargs, is_template_text
from grpo.errors import InputError
from rewards.records import find_column

COLUMN = "chat_template_kwargs"


def use_own_template(settings: DataSettings, tokenizer: Any) -> None:
    """It replaces the tokenizer's, and so is saved with the model that was trained on it."""
    if (template := settings.chat_template) is None:
        return
    try:
        tokenizer.chat_template = template if is_template_text(template) else Path(template).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"data.chat_template: {error}. Give a UTF-8 file, or the Jinja template itself.") from error
    question = [{"role": "user", "content": "31415926"}]
    try:
        rendered = tokenizer.apply_chat_template(question, tokenize=False, **settings.chat_template_kwargs)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"data.chat_template fails on a chat of one user message: {error}. Mend it.") from error
    if question[0]["content"] not in rendered:
        raise InputError("data.chat_template leaves the user's message out. It must write the `content` of `messages`.")


@functools.cache
def _column(columns: tuple[str, ...]) -> str:
    return find_column(COLUMN, columns) or COLUMN


def template_variables(problem: Problem) -> dict[str, Any]:
    """The config's, with the row's own on top."""
    shared, cell = problem.layout.source.chat_template_kwargs, problem.cells.get(_column(problem.layout.columns))
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell
        return shared
    try:
        own = json.loads(cell) if isinstance(cell, str) else cell  # a text, in a CSV file
        if not isinstance(own, dict):
            raise ValueError('write a mapping, such as {"enable_thinking": false}')
        # Parquet gives every row the keys that any has.
        return shared | check_template_kwargs({name: value for name, value in own.items() if value is not None})
    except ValueError as error:
        raise InputError(f"{problem.origin}: {COLUMN} is {reprlib.repr(cell)}: {error}.") from error
