"""OpenAI's chat completions: what a request asks for, and the shapes of replies and errors."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from openai.types import CompletionUsage, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from grpo.data.chat_forms import in_todays_form, with_tool_names
from grpo.data.columns import Messages, is_prompt, non_text_part, read_content
from grpo.errors import InputError
from rewards.environments.records import Message

MODEL = "policy"
# An agent that asks for one of these reads the result, so it cannot do without.
REFUSED = ("logprobs", "top_logprobs", "functions", "audio", "web_search_options")
# These values ask for nothing else than what is done anyway.
HARMLESS: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "store": False,
}


class RefusalError(Exception):
    """It goes to the agent as an error of OpenAI's API. Its clients repeat none of the statuses that are used here."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.error, self.status = (
            ErrorObject(message=message, type="invalid_request_error", code=code, param=param),
            status,
        )


class _Function(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str = Field(min_length=1)
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class _Body(BaseModel):
    """OpenAI's own types for a request check nothing until they are iterated."""

    model_config = ConfigDict(extra="allow")
    model: str = MODEL
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[_Tool] | None = None
    n: int | None = Field(None, ge=1, le=128)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class ChatRequest:
    model: str
    messages: Messages  # with texts as their contents, as chat templates take them
    tools: list[dict[str, Any]]
    may_call: bool
    choices: int
    stop: tuple[str, ...]
    max_tokens: int | None
    stream: bool
    streams_usage: bool
    others: dict[str, Any]  # the parameters that are not honoured, unless they equal the run's own


def read_request(body: bytes) -> ChatRequest:
    try:
        given = _Body.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or None
        raise RefusalError(f"{param or 'The body'}: {first['msg']}.", "invalid_value", param) from None
    others = {key: value for key, value in (given.model_extra or {}).items() if value not in (None, HARMLESS.get(key))}
    if refused := [key for key in REFUSED if others.pop(key, None)]:
        raise RefusalError(f"{refused[0]} is not supported by this endpoint.", "unsupported_parameter", refused[0])
    choice = others.pop("tool_choice") if others.get("tool_choice") in ("auto", "none") else "auto"
    return ChatRequest(
        model=given.model,
        messages=_read_messages(given.messages),
        tools=json.loads(body)["tools"] if given.tools else [],  # in the agent's order of keys, which a template shows
        may_call=choice != "none",
        choices=given.n or 1,
        stop=(given.stop,) if isinstance(given.stop, str) else tuple(given.stop or ()),
        max_tokens=given.max_completion_tokens or given.max_tokens,
        stream=bool(given.stream),
        streams_usage=bool(given.stream_options and given.stream_options.include_usage),
        others=others,
    )


def _read_messages(given: Messages) -> Messages:
    messages = read_content([each | {"content": each.get("content") or ""} for each in given])
    if part := non_text_part(messages):
        raise RefusalError(
            f"A message has a part of type {part!r}, and only text is taken.", "invalid_value", "messages"
        )
    if not is_prompt(messages):
        raise RefusalError("Each message needs a `role`, and a text as its `content`.", "invalid_value", "messages")
    try:
        messages = with_tool_names([in_todays_form(each, "messages") for each in messages])
    except InputError as error:
        raise RefusalError(str(error), "invalid_value", "messages") from None
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def completion(
    request: ChatRequest, name: str, replies: list[tuple[Message, bool]], read: int, written: int
) -> ChatCompletion:
    """Each reply is a message, and whether it ended before the limit. `read` and `written` count tokens."""
    choices = []
    for index, (message, finished) in enumerate(replies):
        calls = [
            call | {"id": f"call_{name}_{index}_{number}", "function": _with_json(call["function"])}
            for number, call in enumerate(message.get("tool_calls", []))
        ]
        shown = message | {"content": message["content"] or None, "tool_calls": calls} if calls else message
        reason = "tool_calls" if calls else "stop" if finished else "length"
        choices.append({"index": index, "message": shown, "finish_reason": reason})
    usage = CompletionUsage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)
    head = {"id": f"chatcmpl-{name}", "object": "chat.completion", "created": int(time.time()), "model": request.model}
    return ChatCompletion.model_validate(head | {"choices": choices, "usage": usage})


def _with_json(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def as_events(whole: ChatCompletion, with_usage: bool) -> Iterator[str]:
    """The reply as a stream. A turn is drawn whole, so each choice comes in one piece, and then its end."""
    head = whole.model_dump(include={"id", "created", "model"}) | {"object": "chat.completion.chunk"}
    pieces: list[dict[str, Any]] = []
    for choice in whole.choices:
        delta = choice.message.model_dump(exclude_unset=True)
        for number, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = number
        pieces.append({"choices": [{"index": choice.index, "delta": delta, "finish_reason": None}]})
        pieces.append({"choices": [{"index": choice.index, "delta": {}, "finish_reason": choice.finish_reason}]})
    for piece in pieces + [{"choices": [], "usage": whole.usage}] * with_usage:
        yield f"data: {ChatCompletionChunk.model_validate(head | piece).model_dump_json(exclude_unset=True)}\n\n"
    yield "data: [DONE]\n\n"


def model_list() -> dict[str, Any]:
    return {"object": "list", "data": [Model(id=MODEL, created=0, object="model", owned_by="grpo").to_dict()]}
