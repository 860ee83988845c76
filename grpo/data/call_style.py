"""How a chat template wants the calls in a chat, and how it writes one. Both are found by trying it."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jinja2 import TemplateError

from rewards.environments.records import Message, ToolCall
from rewards.reasoning import find_thoughts

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)
WORD = "31415926"  # a text that is easy to find again in a template's output
ANSWER = "\ufdd2"  # no real text has it. In an episode's outline, it marks a turn that the model has sampled.
QUESTION = {"role": "user", "content": "Hello"}
SAMPLE_CALL = ToolCall("look_up", {"words": "a b"})
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks words up.",
        "parameters": {
            "type": "object",
            "properties": {"words": {"type": "string", "description": "The words."}},
            "required": ["words"],
        },
    },
}
Render = Callable[..., str]  # takes messages, and `prompt` for whether the model's next turn is opened


def as_message(text: str, calls: list[ToolCall]) -> Message:
    """An assistant's turn, as chat templates take it."""
    written = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": text} | ({"tool_calls": written} if calls else {})


def is_prefilled(messages: list[Message]) -> bool:
    """Whether the model is to continue the last message. A turn that it has sampled is over."""
    return messages[-1]["role"] == "assistant" and not str(messages[-1].get("content")).endswith(ANSWER)


class CallStyle(NamedTuple):
    """Most templates take a call's arguments as an object, where OpenAI's API gives JSON in a text."""

    json_text: bool = False  # this one takes that text
    ids: bool = False  # it demands an id of nine letters and digits on each call and result, as Mistral's do
    in_content: bool = False  # it asks for <tool_call> and never writes one, as SmolLM3's

    def apply(self, messages: list[Message]) -> list[Message]:
        fresh, unanswered, styled = (f"call{n:05}" for n in itertools.count()), dict[Any, str](), []
        for message in messages:
            calls = [self._with_arguments(call) for call in message.get("tool_calls") or []]
            if self.ids and calls:
                old = [call.get("id") or place for place, call in enumerate(calls)]
                new = [str(name) if re.fullmatch("[A-Za-z0-9]{9}", str(name)) else next(fresh) for name in old]
                calls = [call | {"id": name} for call, name in zip(calls, new, strict=True)]
                unanswered = dict(zip(old, new, strict=True))
            elif self.ids and message["role"] == "tool":
                key = message.get("tool_call_id") or next(iter(unanswered), None)
                message = message | {"tool_call_id": unanswered.pop(key, None) or next(fresh)}
            if calls and self.in_content:
                functions = (
                    {key: call.get("function", call).get(key) for key in ("name", "arguments")} for call in calls
                )
                lines = [f"<tool_call>\n{json.dumps(each, ensure_ascii=False)}\n</tool_call>" for each in functions]
                message = message | {"content": "\n".join(filter(None, [message["content"], *lines]))}
            styled.append(message | {"tool_calls": calls} if calls else message)
        return styled

    def _with_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": self._with_arguments(call["function"])}
        if isinstance(arguments := call.get("arguments"), str) and not self.json_text:
            with contextlib.suppress(ValueError):  # a malformed call stays as it was written
                return call | {"arguments": json.loads(arguments or "{}")}
        is_object = self.json_text and isinstance(arguments, dict)
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False)} if is_object else call


def find_style(tokenizer: Any, variables: dict[str, Any]) -> CallStyle:
    """The plainest style in which the template takes a call and its result, and writes no Python in their place."""
    call = ToolCall(SAMPLE_CALL.name, {"words": WORD})
    chat = [QUESTION, as_message("", [call]), {"role": "tool", "name": call.name, "content": "1"}]
    for style in itertools.starmap(CallStyle, itertools.product((False, True), repeat=2)):
        with contextlib.suppress(*TEMPLATE_ERRORS):
            text = tokenizer.apply_chat_template(
                style.apply(chat), tokenize=False, **variables | {"tools": [SAMPLE_TOOL]}
            )
            if repr(call.arguments) not in text:
                return style._replace(in_content=WORD not in text and "<tool_call>" in text)
    return CallStyle()


def written_call(render: Render, message: Message) -> tuple[str, str]:
    """What the model would write for a turn of calls, without its thinking, and what then ends the turn."""
    before, _, after = render(QUESTION, as_message(WORD, [])).partition(WORD)
    header = os.path.commonprefix([before, render(QUESTION, prompt=True)])  # noqa: RUF071 (they are no paths)
    turn = render(QUESTION, message).removeprefix(header)
    turn = turn[max((thought.end for thought in find_thoughts(turn) if thought.closed), default=0) :]
    # A turn of calls may have a stop token of its own, as gpt-oss's <|call|>.
    end = after if turn.endswith(after) else "".join(re.findall(r"<[^<>]+>\s*\Z", turn))
    return turn.removesuffix(end).strip(), end.strip()
