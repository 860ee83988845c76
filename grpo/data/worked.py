"""Reads worked examples: chats, prompts with completions, or the samples that passed in `grpo eval --out`."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from grpo.config.data import DataSettings, Source
from grpo.config.supervised import SupervisedSettings
from grpo.data.call_style import as_message
from grpo.data.columns import (
    FieldPath,
    Messages,
    fields_named,
    is_prompt,
    keep_rows,
    read_content,
    value_at,
    without_nulls,
)
from grpo.data.overlap import RESULT_COLUMNS, evaluated_rows
from grpo.data.problems import Problem, find_layout, read_problem
from grpo.data.sources import read_source
from grpo.data.tables import Table
from grpo.errors import InputError, logger
from rewards.user_code import UserCode

KEY = "supervised.data"
CHAT_COLUMNS = ("messages", "conversations", "conversation")
COMPLETION_COLUMNS = ("completion", "response", "output")
_PROMPT_SETTINGS = ("prompt_template", "system_prompt", "examples", "chat_template_kwargs")
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True, eq=False)
class Worked:
    """A problem, whose content ends where the policy first writes, and all that follows."""

    problem: Problem
    rest: Messages  # from the first turn to the last. There are none if the completion is blank.
    is_sampled: bool = False  # whether a model wrote it, so that it needs no tidying
    finished: bool = True  # a sample that was cut off has no stop token
    opening: Messages | None = None  # an episode's, with the templates applied and what its environment added


def read_worked(settings: SupervisedSettings, data: DataSettings, code: UserCode) -> Iterator[list[Worked]]:
    """Yields each table's examples."""
    for given in settings.data:
        source = _like_the_prompts(given, data)
        tables = [keep_rows(table, source.keep or {}) for table in read_source(source, data, False, KEY)]
        if not any(table.rows for table in tables):
            raise InputError(f"{KEY}: no row of {source.path} meets {source.keep}. Change its `keep`.")
        for table in (table for table in tables if table.rows):
            names = {key: _column_name(table, data, key) for key in ("prompt_field", "answer_field")}
            own = source.model_copy(update={key: getattr(source, key) or name for key, name in names.items()})
            if all(name in table.columns for name in RESULT_COLUMNS) and not settings.completion_field:
                yield _passing_samples(table, own, code)
            else:
                yield _given_turns(table, own, code, settings.completion_field, bool(given.prompt_field))


def evaluated(examples: Sequence[Worked], held_out: Sequence[Sequence[Problem]], by: str) -> set[Worked]:
    """Those of one table's examples that answer a held-out prompt, in any of their turns."""
    asked = {question: example for example in examples for question in _questions(example)}
    return {asked[question] for problems in held_out for question in evaluated_rows(list(asked), problems, by)}


def _questions(example: Worked) -> Iterator[Problem]:
    """The chat up to each turn, and each message of the user by itself. Another system message or gold is no excuse."""
    problem = replace(example.problem, answer=None)
    is_chat = isinstance(problem.content, list)
    if not is_chat:
        yield problem
    if example.is_sampled and not is_chat:
        return
    opening = problem.content if isinstance(problem.content, list) else [{"role": "user", "content": problem.content}]
    chat = [message for message in (*opening, *example.rest) if message["role"] != "system"]
    for place, message in enumerate(chat):
        if message["role"] == "user" and (is_chat or place):
            yield replace(problem, content=[message])
            yield replace(problem, content=chat[: place + 1])
    if is_chat:
        yield replace(problem, content=[message for message in opening if message["role"] != "system"])


def _like_the_prompts(source: Source, data: DataSettings) -> Source:
    """The model must read an example's prompt as it will in RL, so the source gets the settings of those prompts."""
    others = data.sources(False) or data.sources(True)
    found: dict[str, Any] = {"split": source.split or data.train_split, "encoding": source.encoding or data.encoding}
    for name in (name for name in _PROMPT_SETTINGS if getattr(source, name) in (None, {})):
        values = [getattr(other, name) for other in others]
        found[name] = values[0] if values and values.count(values[0]) == len(values) else getattr(data, name)
        if any(value != found[name] for value in values):
            logger.warning(
                f"the sources of data.train differ in {name}, so {source.title} takes that of `data`. To choose "
                f"another, set it in {KEY}."
            )
    found.setdefault("chat_template_kwargs", data.chat_template_kwargs | source.chat_template_kwargs)
    return source.model_copy(update=found)


def _column_name(table: Table, data: DataSettings, key: str) -> str | None:
    """The name that the prompts' data has for that column, if this table has it too."""
    names = (getattr(each, key) for each in (*data.sources(False), *data.sources(True), data))
    return next((name for name in names if name and fields_named(table, name)), None)


def _given_turns(table: Table, source: Source, code: UserCode, named: str | None, has_prompt: bool) -> list[Worked]:
    chats = [name for name in CHAT_COLUMNS if fields_named(table, name)]
    if chats and not (named or has_prompt):
        source = source.model_copy(update={"prompt_field": chats[0]})
    layout = find_layout(table, source, code, is_scored=False)
    names = [named] if named else COMPLETION_COLUMNS
    fields = [field for name in names for field in fields_named(table, name)]
    examples = []
    for row in table.rows:
        problem, whole = read_problem(layout, row), read_content(value_at(row[1], layout.prompt_field))
        is_chat = isinstance(whole, list)
        if fields and not (is_chat and source.prompt_field in chats and not named and _first_turn(whole)):
            problem, rest = replace(problem, content=whole or problem.content), _completion(problem, fields[0])
        elif is_chat and not named:
            if not (first := _first_turn(whole)):
                raise InputError(
                    f"{problem.origin}: the chat has no turn of the assistant after one of the user, so there is "
                    "nothing to learn from it. Add the reply, or remove the row."
                )
            problem, rest = replace(problem, content=whole[:first]), whole[first:]
        else:
            raise InputError(
                f"{table.name} has no column {names[0]!r}, with what the model should write. Set "
                f"supervised.completion_field to one of: {', '.join(sorted(table.columns))}."
            )
        examples.append(Worked(problem, _tidied(without_nulls(rest) if layout.is_arrow else rest, problem)))
    return examples


def _first_turn(chat: Messages) -> int | None:
    """A greeting that precedes the user's first message belongs to the prompt."""
    roles = [message["role"] for message in chat]
    return next((place for place, role in enumerate(roles) if role == "assistant" and "user" in roles[:place]), None)


def _completion(problem: Problem, field: FieldPath) -> Messages:
    content = read_content(value_at(problem.cells, field))
    if isinstance(content, list) and is_prompt(content) and content[0]["role"] == "assistant":
        return content
    if isinstance(content, list | dict):
        raise InputError(
            f"{problem.origin}: {'.'.join(field)} is {reprlib.repr(content)}. It must be a text, or a list of "
            "messages that begins with the assistant's."
        )
    return [as_message("" if content is None else str(content), [])]


def _tidied(rest: Messages, problem: Problem) -> Messages:
    """Joins messages of the assistant that follow each other into one turn, and ends at the last turn."""
    if unknown := [message["role"] for message in rest if message["role"] not in _ROLES]:
        raise InputError(f"{problem.origin}: a message has the role {unknown[0]!r}. Use {', '.join(_ROLES)}.")
    tidy: Messages = []
    for role, run in groupby(rest, lambda message: message["role"]):
        messages = [{key: value for key, value in message.items() if value is not None} for message in run]
        if role == "assistant" and len(messages) > 1:
            calls = [call for message in messages for call in message.get("tool_calls", [])]
            content = "\n".join(filter(None, (message["content"] for message in messages)))
            messages = [messages[0] | {"content": content} | ({"tool_calls": calls} if calls else {})]
        tidy += messages
    turns = [place for place, m in enumerate(tidy) if is_trained(m) and (m["content"].strip() or m.get("tool_calls"))]
    return tidy[: turns[-1] + 1] if turns else []


def is_trained(message: dict[str, Any]) -> bool:
    """In OpenAI's files for fine-tuning, a weight of 0 makes a turn mere context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _passing_samples(table: Table, source: Source, code: UserCode) -> list[Worked]:
    layout, examples = find_layout(table, source, code, is_scored=False), []
    for row in table.rows:
        problem = read_problem(layout, row)
        try:
            examples += [_sample(problem, sample) for sample in _passing(problem)]
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{problem.origin}: `samples` is not as `grpo eval --out` writes it ({error!r}). Evaluate again."
            ) from error
    if not examples:
        raise InputError(
            f"No sample in {table.name} passed, so there is nothing to learn from it. Evaluate with more "
            "eval.samples, on easier prompts, or with a stronger model."
        )
    return examples


def _passing(problem: Problem) -> list[dict[str, Any]]:
    """Where the samples do not say whether they passed, their rewards must account for the row's pass rate."""
    samples, rate = problem.cells["samples"], problem.cells.get("pass_rate") or 0
    if all("passed" in sample for sample in samples):
        return [sample for sample in samples if sample["passed"]]
    passing = [sample for sample in samples if rate == 1 or (rate and (sample["reward"] or 0) >= 1)]
    if len(passing) != round(rate * len(samples)) or (rate < 1 and any(len(s.get("rewards", ())) > 1 for s in samples)):
        raise InputError(f"{problem.origin} does not say which of its samples passed. Run `grpo eval --out` again.")
    return passing


def _sample(problem: Problem, sample: dict[str, Any]) -> Worked:
    finished = sample.get("finish_reason") not in ("length", "max_context")
    if not (messages := sample.get("messages")):
        return Worked(problem, [as_message(sample["completion"], [])], True, finished)
    opening, rest = messages[: sample["opening_messages"]], messages[sample["opening_messages"] :]
    while rest and rest[-1]["role"] != "assistant":
        rest.pop()
    return Worked(problem, rest, True, finished, opening)
