"""A chat template of the user's own, and the variables that a template is given."""

import contextlib
import functools
import re
import reprlib
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from grpo.data.messages import parse_cell, without_padding
from grpo.data.problems import Problem
from grpo.data.settings import DataSettings, check_template_kwargs, is_template_text
from grpo.errors import InputError
from rewards.records import find_column

COLUMN = "chat_template_kwargs"
PROBE = "31415926"
_MARKER = re.compile(r"<(?!/?think>)[^<>\s]+>|\[/?[A-Z_]+\]")


def use_own_template(settings: DataSettings, tokenizer: Any) -> None:
    """It replaces the tokenizer's, and so is saved with the model that was trained on it."""
    if (template := settings.chat_template) is None:
        return
    try:
        tokenizer.chat_template = template if is_template_text(template) else Path(template).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"data.chat_template: {error}. Give a UTF-8 file, or the Jinja template itself.") from error
    question = [{"role": "user", "content": PROBE}]
    try:
        rendered = tokenizer.apply_chat_template(question, tokenize=False, **settings.chat_template_kwargs)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"data.chat_template fails on a chat of one user message: {error}. Mend it.") from error
    if question[0]["content"] not in rendered:
        raise InputError("data.chat_template leaves the user's message out. It must write the `content` of `messages`.")


@functools.cache
def _column(name: str, columns: tuple[str, ...]) -> str:
    return find_column(name, columns) or name


def tools_cell(problem: Problem) -> Any:
    """None if it is empty, or if `data.prompt_template` shows it to the model."""
    if "{tools}" in (problem.layout.source.prompt_template or "").casefold():
        return None
    cell = problem.cells.get(_column("tools", problem.layout.columns))
    return None if cell != cell or cell in ("", "[]", "null", []) else cell


def row_tools(problem: Problem) -> list[dict[str, Any]] | None:
    """None unless the cell holds definitions. Never an empty list, for which some templates announce tools."""
    cell = tools_cell(problem)
    tools = parse_cell(cell) if isinstance(cell, str) else without_padding(cell) if problem.layout.is_arrow else cell
    tools = [parse_cell(tool) if isinstance(tool, str) else tool for tool in tools] if isinstance(tools, list) else []
    return tools if tools and all(isinstance(tool, dict) for tool in tools) else None


class TurnMarkers:
    """Tells a text that has been through the tokenizer's chat template from one that only mentions a marker."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        chat, rendered = [{"role": "user", "content": PROBE}], ""
        with contextlib.suppress(TemplateError, TypeError, ValueError):  # the rows will show what it refuses
            rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **variables)
        self.closing = rendered.partition(PROBE)[2].strip()
        self.end_of_turn = next(iter(_MARKER.findall(self.closing)), None)

    def are_in(self, text: str) -> bool:
        if self.end_of_turn is None or self.end_of_turn not in text:
            return False
        return bool(_MARKER.match(text.lstrip())) or text.rstrip().endswith(self.closing)


def template_variables(problem: Problem) -> dict[str, Any]:
    """The config's, with the row's own on top."""
    shared = problem.layout.source.chat_template_kwargs
    cell = problem.cells.get(_column(COLUMN, problem.layout.columns))
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell
        return shared
    try:
        own = parse_cell(cell) if isinstance(cell, str) else cell  # a text, in a CSV file
        if not isinstance(own, dict):
            raise ValueError('write a mapping, such as {"enable_thinking": false}')
        # Parquet gives every row the keys that any has.
        return shared | check_template_kwargs({name: value for name, value in own.items() if value is not None})
    except ValueError as error:
        raise InputError(f"{problem.origin}: {COLUMN} is {reprlib.repr(cell)}: {error}.") from error
