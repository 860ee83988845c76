"""Turns a worked example into the rollout in which the policy would have written it.

The contexts come from the code that makes those of RL. A turn is what the chat template writes after its generation
prompt, up to the first stop token.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Collection, Iterator
from functools import partial
from itertools import takewhile

import numpy as np

from grpo.data.call_style import SAMPLE_TOOL, WORD, as_message, is_prefilled, written_call
from grpo.data.columns import Messages
from grpo.data.problems import Problem
from grpo.data.tool_calls import ToolFormat, find_format
from grpo.data.worked import Worked, is_trained
from grpo.episodes.conversation import Codec, Conversation, Conversations
from grpo.errors import InputError
from grpo.types import Trajectory, Turn
from rewards.environments.records import Message, plain_copy
from rewards.reasoning import find_thoughts, opening_of
from rollout_workers.types import Ints, Sample

_NO_TOOLS = ToolFormat("none", [])


class Replay:
    def __init__(self, conversations: Conversations, stops: Collection[int]) -> None:
        self.conversations, self.encoder, self.stops = conversations, conversations.encoder, stops
        tokenizer = self.encoder.tokenizer
        self.codec, self.stop_names = Codec(tokenizer), tokenizer.convert_ids_to_tokens(list(stops))
        self.last_resort = [tokenizer.eos_token_id] if tokenizer.eos_token_id in stops else list(stops)[:1]

    def trajectory(self, example: Worked) -> Trajectory:
        turns = []
        for context, ids, message in self._turns(example):
            if message is example.rest[-1] and not example.finished:
                ids = ids[:-1]
            if is_trained(message):
                turns.append(Turn(context, Sample(ids, np.zeros(len(ids)), "stop", weights_version=0)))
        return Trajectory.from_turns(turns)

    def _turns(self, example: Worked) -> Iterator[tuple[Ints, list[int], Message]]:
        problem, rest = example.problem, example.rest
        if len(rest) == 1 and not example.opening:
            (prompt,) = self.encoder.encode([problem])
            before = self.encoder.messages(problem) if self.encoder.chat else []
            yield np.array(prompt.token_ids, np.int32), self._ids(example, before, rest[0]), rest[0]
            return
        if not self.encoder.chat:
            raise InputError(f"{problem.origin} has several turns, which need a chat template, and none is in use.")
        opening = example.opening or self.encoder.messages(problem)
        dialect = self.conversations.dialect(problem, self._tool_format(problem, rest))
        render = partial(self.encoder.render_chat, problem)
        conversation = Conversation(opening, self.encoder.messages(problem), render, dialect, self.stops)
        for place in (place for place, message in enumerate(rest) if message["role"] == "assistant"):
            ids = self._ids(example, [*opening, *rest[:place]], rest[place])
            yield conversation.context, ids, rest[place]
            conversation.add_turn(ids, finished=True)
            if replies := list(takewhile(lambda message: message["role"] != "assistant", rest[place + 1 :])):
                conversation.add_replies(replies, max_tokens=sys.maxsize)

    def _tool_format(self, problem: Problem, rest: Messages) -> ToolFormat:
        """Without tools of the run's own, a sample tool shows whether the template needs a call before each result."""
        if (found := self.encoder.tool_format(problem)) and found.schemas:
            return found
        return self._own_format if any(message["role"] == "tool" for message in rest) else _NO_TOOLS

    @functools.cached_property
    def _own_format(self) -> ToolFormat:
        with contextlib.suppress(InputError):  # no parser reads its calls, and none is needed here
            return find_format("auto", [SAMPLE_TOOL], self.encoder.tokenizer, {})
        return _NO_TOOLS

    def _ids(self, example: Worked, before: Messages, message: Message) -> list[int]:
        """A stop token's name within the turn stays text, or the turn would be cut there."""
        content = message["content"]
        for name in self.stop_names:
            content = content.rstrip().removesuffix(name) if content.rstrip().endswith(name) else content
        message = plain_copy(message | {"content": content}, partial(self.codec.escape, only=self.stop_names))
        ids = self.codec.encode(self._written(example, before, message) if before else message["content"])
        end = next((place for place, token in enumerate(ids) if token in self.stops), None)
        return ids + self.last_resort if end is None else ids[: end + 1]

    def _written(self, example: Worked, before: Messages, message: Message) -> str:
        """The turn as the template writes it, unless that would change a sample or lose some of the turn."""
        render = partial(self.encoder.render_chat, example.problem)
        prompt, content, calls = render(before), message["content"], message.get("tool_calls", [])
        whole = "" if is_prefilled(before) else render([*before, message], goes_on=False)
        text = whole.removeprefix(prompt)
        is_kept = (
            text.lstrip().startswith(content.strip()) if example.is_sampled else _squeezed(content) in _squeezed(text)
        )
        if not (whole.startswith(prompt) and is_kept):
            write = partial(written_call, lambda *chat, prompt=False: render(list(chat), goes_on=prompt))
            written, end = write(as_message("" if calls else WORD, []) | ({"tool_calls": calls} if calls else {}))
            thought = content if example.is_sampled else _after_opening(prompt, message)
            text = thought + (written if calls else "") + end
        if any(str(call.get("function", call).get("name")) not in text for call in calls):
            raise InputError(
                f"{example.problem.origin} has a tool call, which the chat template does not write. Give the tools as "
                "environment.tools, to have them written in plain text, or another template as data.chat_template."
            )
        return text


def _after_opening(prompt: str, message: Message) -> str:
    """Where the template has opened the reasoning, the policy goes on from there, and must close it."""
    content = message["content"]
    if not (opened := opening_of(prompt).strip()):
        return content
    content = content.lstrip().removeprefix(opened).lstrip()
    if find_thoughts(content, prompt)[0].closed or not re.fullmatch(r"<\w+>", opened):
        return content
    return f"{message.get('reasoning_content', '')}\n</{opened[1:]}\n\n{content}"


def _squeezed(text: str) -> str:
    return "".join(text.split())
