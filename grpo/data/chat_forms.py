"""Brings the published forms of worked examples into one: messages with `role`, `content` and `tool_calls`."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from grpo.config.data import Source
from grpo.data.columns import Messages, parse_cell
from grpo.data.tables import Table
from grpo.data.template import template_columns
from grpo.errors import InputError
from rewards.environments.records import Message
from rewards.records import find_column

ROLES = ("system", "developer", "user", "assistant", "tool")
SPEAKERS = {"human": "user", "gpt": "assistant"}


def from_sharegpt(table: Table, column: str) -> Table:
    def converted(cell: Any) -> Any:
        chat = parse_cell(cell) if isinstance(cell, str) else cell
        if not (isinstance(chat, list) and all(isinstance(m, dict) and {"from", "value"} <= m.keys() for m in chat)):
            return cell
        return [
            {"role": SPEAKERS.get(m["from"], m["from"]), "content": m["value"], "weight": m.get("weight")} for m in chat
        ]

    name = find_column(column, table.columns) or column
    return replace(table, rows=[(number, cells | {name: converted(cells.get(name))}) for number, cells in table.rows])


def is_alpaca(table: Table, given: Source) -> bool:
    """Its prompt is `instruction`, and then any `input`."""
    others = any(find_column(name, table.columns) for name in ("prompt", "question", "problem"))
    is_meant = given.prompt_field == "instruction" or not (given.prompt_field or others)
    return is_meant and bool(find_column("instruction", table.columns))


def from_alpaca(table: Table, source: Source) -> Table:
    task, more = (find_column(name, table.columns) or "" for name in ("instruction", "input"))
    if find_column("input", template_columns(source.prompt_template or "")):
        return table

    def joined(cells: dict[str, Any]) -> dict[str, Any]:
        has_both = isinstance(cells.get(task), str) and cells.get(more) not in (None, "")
        return cells | {task: f"{cells[task]}\n\n{cells[more]}"} if has_both else cells

    return replace(table, rows=[(number, joined(cells)) for number, cells in table.rows])


def is_trained(message: Message) -> bool:
    """In OpenAI's files for fine-tuning, a weight of 0 makes a turn mere context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def tidied(messages: Messages, origin: str) -> Messages:
    """Joins messages of the assistant that follow each other into one turn, and ends at the last that is trained on."""
    tidy: Messages = []
    named = with_tool_names([in_todays_form(message, origin) for message in messages])
    for role, run in groupby(named, lambda message: message["role"]):
        alike = list(run)
        tidy += [_joined(alike, origin)] if role == "assistant" else alike
    turns = [place for place, m in enumerate(tidy) if is_trained(m) and (m["content"].strip() or m.get("tool_calls"))]
    return tidy[: turns[-1] + 1] if turns else []


def in_todays_form(given: Message, origin: str) -> Message:
    """OpenAI's older files have `function_call` and the role `function`."""
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = "tool" if message["role"] == "function" else message["role"]
    if message["role"] not in ROLES:
        raise InputError(f"{origin}: a message has the role {message['role']!r}. Use {', '.join(ROLES)}.")
    older = [{"type": "function", "function": message.pop("function_call")}] if "function_call" in message else []
    calls = message.pop("tool_calls", None) or older
    calls = parse_cell(calls) if isinstance(calls, str) else calls
    calls = calls if isinstance(calls, list) else [calls]
    functions = (call.get("function", call) if isinstance(call, dict) else None for call in calls)
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise InputError(f"{origin}: `tool_calls` must be a list of calls, each with a function's name and arguments.")
    return message | ({"tool_calls": calls} if calls else {})


def _joined(messages: Messages, origin: str) -> Message:
    if len(set(map(is_trained, messages))) > 1:
        raise InputError(f"{origin}: the assistant's messages of one turn differ in `weight`. Give them the same.")
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    content = "\n".join(filter(None, (message["content"] for message in messages)))
    return messages[0] | {"content": content} | ({"tool_calls": calls} if calls else {})


def with_tool_names(messages: Messages) -> Messages:
    """Some templates write the tool's name, which a result may leave to its call."""
    named, open_calls = [], list[dict[str, Any]]()
    for message in messages:
        if message["role"] != "tool":
            open_calls = [*(open_calls if message["role"] == "assistant" else []), *message.get("tool_calls", [])]
        elif open_calls:
            by_id = (call for call in open_calls if call.get("id") and call["id"] == message.get("tool_call_id"))
            open_calls.remove(call := next(by_id, open_calls[0]))
            message = {"name": call.get("function", call)["name"]} | message
        named.append(message)
    return named
