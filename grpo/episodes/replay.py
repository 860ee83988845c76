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

from grpo.data.call_style import QUESTION, SAMPLE_CALL, SAMPLE_TOOL, WORD, as_message, is_prefilled, written_call
from grpo.data.chat_forms import is_trained
from grpo.data.columns import Messages
from grpo.data.problems import Problem
from grpo.data.tool_calls import ToolFormat, find_format
from grpo.data.worked import Worked
from grpo.episodes.conversation import THINKING_KEYS, Conversation, Conversations
from grpo.errors import InputError, logger
from grpo.types import Trajectory, Turn
from rewards.environments.records import Message, plain_copy
from rewards.reasoning import find_thoughts, opening_of
from rollout_workers.types import Ints, Sample

_NO_TOOLS = ToolFormat("none", [])


class Replay:
    def __init__(self, conversations: Conversations, stops: Collection[int]) -> None:
        self.conversations, self.encoder, self.stops = conversations, conversations.encoder, stops
        tokenizer = self.encoder.tokenizer
        self.codec, self.stop_names = conversations.codec, tokenizer.convert_ids_to_tokens(list(stops))
        self.end_of_text = [tokenizer.eos_token_id] if tokenizer.eos_token_id in stops else list(stops)[:1]
        self.has_lost_thinking = False

    def trajectory(self, example: Worked) -> Trajectory:
        turns = []
        for context, before, ids, message in self._turns(example):
            if message is example.rest[-1] and not example.finished:
                ids = ids[:-1]
            if is_trained(message):
                images = self.encoder.images_in(example.problem, np.concatenate([context, ids]), before)
                turns.append(Turn(context, Sample(ids, np.zeros(len(ids)), "stop", weights_version=0), images))
        return Trajectory.from_turns(turns)

    def _turns(self, example: Worked) -> Iterator[tuple[Ints, Messages, list[int], Message]]:
        """Each turn's context as ids and as messages, and the turn likewise."""
        problem, rest = example.problem, example.rest
        if len(rest) == 1 and not example.opening:
            (prompt,) = self.encoder.encode([problem])
            before = self.encoder.messages(problem) if self.encoder.chat else []
            yield np.array(prompt.token_ids, np.int32), before, self._ids(example, before, rest[0]), rest[0]
            return
        if not self.encoder.chat:
            raise InputError(f"{problem.origin} has several turns, which need a chat template, and none is in use.")
        opening = example.opening or self.encoder.messages(problem)
        dialect = self.conversations.dialect(problem, self._tool_format(problem, rest))
        render = partial(self.encoder.render_chat, problem)
        conversation = Conversation(opening, self.encoder.messages(problem), render, dialect, self.stops)
        for place in (place for place, message in enumerate(rest) if message["role"] == "assistant"):
            ids = self._ids(example, [*opening, *rest[:place]], rest[place])
            yield conversation.context, conversation.messages, ids, rest[place]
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
        if end is not None:
            return ids[: end + 1]
        return ids + (
            (before and self._next_header(example.problem, bool(message.get("tool_calls")))) or self.end_of_text
        )

    def _next_header(self, problem: Problem, has_calls: bool) -> list[int]:
        """Some templates, as GLM's, end a turn only with the stop token that opens the next message."""
        chat = [QUESTION, as_message("Hello", [SAMPLE_CALL] * has_calls)]
        reply = {"role": "tool" if has_calls else "user", "name": SAMPLE_CALL.name, "content": WORD}
        with contextlib.suppress(InputError):
            shorter, longer = (
                self.encoder.render_chat(problem, each, goes_on=False) for each in (chat, [*chat, reply])
            )
            ids = (self.codec.encode(text) for text in (shorter, longer.rpartition(WORD)[0]))
            before, after = ([token for token in each if token in self.stops] for each in ids)
            return after[len(before) :][:1]
        return []

    def _written(self, example: Worked, before: Messages, message: Message) -> str:
        render, calls = partial(self.encoder.render_chat, example.problem), message.get("tool_calls", [])
        prompt = render(before)
        message = message if opening_of(prompt) else message | {"content": _with_opening(message["content"])}
        text = None if is_prefilled(before) else self._by_template(example, before, prompt, message)
        if text is None:
            write = partial(written_call, lambda *chat, prompt=False: render(list(chat), goes_on=prompt))
            written, end = write(as_message("" if calls else WORD, []) | ({"tool_calls": calls} if calls else {}))
            text = _after_opening(prompt, message, example.finished) + (written if calls else "") + end
        if any(str(call.get("function", call).get("name")) not in text for call in calls):
            raise InputError(
                f"{example.problem.origin} has a tool call, which the chat template does not write. Give the tools as "
                "environment.tools, to have them written in plain text, or another template as data.chat_template."
            )
        if _squeezed(_thinking(message)) not in _squeezed(text) and not self.has_lost_thinking:
            self.has_lost_thinking = True
            logger.warning(
                f"the chat template does not write the thinking that {example.problem.origin} and rows like it give "
                "beside `content`, so that is not trained on. To have it trained on, put it into `content`."
            )
        return text

    def _by_template(self, example: Worked, before: Messages, prompt: str, message: Message) -> str | None:
        """None if the template would change a sample, or lose some of the turn.

        Where it rewrites the earlier turns once this one is added, it is shown the turn after a lone question.
        """
        render, content = partial(self.encoder.render_chat, example.problem), message["content"]
        if not (whole := render([*before, message], goes_on=False)).startswith(prompt):
            lone, whole = render([QUESTION]), render([QUESTION, message], goes_on=False)
            if not whole.startswith(lone) or opening_of(lone) != opening_of(prompt):
                return None
            prompt = lone
        text = whole.removeprefix(prompt)
        if example.is_sampled:
            return text if text.lstrip().startswith(content.strip()) else None
        return text if _squeezed(content) in _squeezed(text) else None


def _thinking(message: Message) -> str:
    return next((str(message[key]) for key in THINKING_KEYS if message.get(key)), "")


def _with_opening(content: str) -> str:
    """A model whose template opens its reasoning writes only the closing tag."""
    first = next(iter(find_thoughts(content)), None)
    closing = content[first.close : first.end] if first and not first.inside else ""
    return f"<{closing[2:]}\n{content}" if re.fullmatch(r"</\w+>", closing) else content


def _after_opening(prompt: str, message: Message, finished: bool) -> str:
    """Where the template has opened the reasoning, the policy goes on from there, and must close it."""
    content = message["content"]
    if not (opened := opening_of(prompt).strip()):
        return content
    if content.lstrip().startswith(opened):
        content = content.lstrip().removeprefix(opened).lstrip()
    if not finished or find_thoughts(content, prompt)[0].closed or not re.fullmatch(r"<\w+>", opened):
        return content
    return f"{_thinking(message)}\n</{opened[1:]}\n\n{content}"


def _squeezed(text: str) -> str:
    return "".join(text.split())
