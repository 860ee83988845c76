"""From an agent's calls to turns. A call that goes on from an earlier reply is given that reply's sampled ids."""

import contextlib
import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo.data.call_style import as_message
from grpo.data.columns import Messages
from grpo.data.problems import Problem
from grpo.episodes.conversation import Conversation, Conversations, Dialect
from rewards.environments.records import Message, plain_copy
from rollout_workers.types import Sample


@dataclass(frozen=True, eq=False)
class Exchange:
    """A chat as the agent knows it, with the ids that stand for it."""

    messages: Messages
    conversation: Conversation
    dialect: Dialect
    opening_length: int  # of the first call in its line
    earlier: "Exchange | None" = None  # the reply that it goes on from


class Calls:
    """The replies of one episode."""

    def __init__(self, conversations: Conversations, problem: Problem, stops: Collection[int]) -> None:
        self.conversations, self.problem, self.stops, self.codec = conversations, problem, stops, conversations.codec
        self.row = conversations.encoder.messages(problem, with_calls=True)
        self.replies: list[Exchange] = []  # those that were delivered

    def ask(self, messages: Messages, tools: list[dict[str, Any]]) -> Exchange:
        """Raises InputError if the chat template refuses it."""
        messages, tools = self._as_text(messages), self._as_text(tools)
        dialect = self.conversations.agents_dialect(
            self.problem, tools, any(each["role"] == "tool" for each in messages)
        )
        render = partial(self.conversations.encoder.render_call, self.problem, dialect.tool_format)
        asked = list(map(_meaning, messages))
        extended = [
            each for each in self.replies if list(map(_meaning, each.messages)) == asked[:-1][: len(each.messages)]
        ]
        if earlier := max(reversed(extended), key=lambda each: len(each.messages), default=None):
            conversation = earlier.conversation.fork(render, dialect)
            conversation.add_replies(messages[len(earlier.messages) :], sys.maxsize)
            return Exchange(messages, conversation, dialect, earlier.opening_length, earlier)
        # What the model has written may hold its own control tokens, such as <think>. Anything else stays text.
        trusted = [*self.row, *(message for message in messages if message["role"] == "assistant")]
        return Exchange(messages, Conversation(messages, trusted, render, dialect, self.stops), dialect, len(messages))

    def answer(self, asked: Exchange, sample: Sample, stop: Sequence[str], may_call: bool) -> Exchange:
        """The chat with the reply at its end. As in OpenAI's API, that ends before the first of the `stop` texts."""
        ids, conversation = sample.token_ids.tolist(), asked.conversation.fork()
        if stop and (ends := [place for each in stop if (place := self.codec.decode(ids).find(each)) >= 0]):
            ids = self.codec.ids_until(ids, min(ends))
        action = conversation.add_turn(ids, sample.finished)
        reply = conversation.messages[-1]
        if not (reply.get("tool_calls") and may_call and asked.dialect.tool_format.schemas and sample.finished):
            reply = as_message(action.text, [])
        messages = [*asked.messages, self._as_text(reply)]
        return Exchange(messages, conversation, asked.dialect, asked.opening_length, asked.earlier)

    def for_logs(self) -> list[dict[str, Any]]:
        """Each reply, with the number of the one that it goes on from, and the messages since."""
        return [
            {
                "extends": self.replies.index(each.earlier) if each.earlier else None,
                "messages": each.messages[len(each.earlier.messages) if each.earlier else 0 :],
            }
            for each in self.replies
        ]

    def _as_text(self, value: Any) -> Any:
        return plain_copy(value, partial(self.codec.escape, only=()), depth=100)


def _meaning(message: Message) -> tuple[Any, ...]:
    """What stays the same when a client stores a message and writes it out again."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    functions = (call.get("function", call) for call in message.get("tool_calls", []))
    return (
        "assistant",
        message["content"].strip(),
        [(each["name"], _parsed(each.get("arguments"))) for each in functions],
    )


def _parsed(arguments: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return json.loads(arguments or "{}")
    return arguments
