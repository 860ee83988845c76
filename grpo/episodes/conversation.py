"""An episode's conversation as token ids.

The chat template never sees what the policy wrote. It renders an outline, in which each turn is a placeholder. Only the
text between the placeholders is encoded, and the sampled ids are put in their places.
"""

import contextlib
import copy
import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy

from grpo.data.call_style import (
    ANSWER,
    QUESTION,
    SAMPLE_TOOL,
    TEMPLATE_ERRORS,
    WORD,
    as_message,
    is_prefilled,
    written_call,
)
from grpo.data.problems import Problem
from grpo.data.prompts import PromptEncoder
from grpo.data.tool_calls import PLAIN_FIX, PlainFormat, Schema, ToolFormat, find_format
from grpo.episodes.codec import NOT_TEXT, THINKING, Codec
from grpo.errors import InputError
from rewards.environments.records import Action, Message, ToolCall
from rewards.image_marks import cut_around_marks
from rewards.reasoning import FINAL_CHANNEL, Markers, described_markers, find_thoughts, opening_of

Render = Callable[[list[Message]], str]  # the chat template, up to where the model writes next
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")  # where a message may hold its thinking
_PLACEHOLDER = re.compile(rf"(?P<thinking>{THINKING}[^{ANSWER}]*)?{ANSWER}(?P<turn>\d+){ANSWER}")
_AFTER_THOUGHT = re.compile(rf"(?:(?:<\|start\|>assistant)?{re.escape(FINAL_CHANNEL)})?\s*")
_PLAIN_WITHOUT_TOOLS = PlainFormat([])


class _Thinking(NamedTuple):
    """The start of a turn up to its answer, in pieces. There is no `open` if the template has written that."""

    open: str
    thinking: str
    close: str
    space: str


@dataclass(frozen=True)
class _Turn:
    ids: list[int]
    stop: int | None  # the stop token that ended it, if one did
    before: str  # the template's text between the previous turn and this one, when this one was sampled
    thought: _Thinking | None


@dataclass(frozen=True)
class Dialect:
    """What the conversations of one source have in common."""

    codec: Codec
    tool_format: ToolFormat
    template: str
    markers: Markers | None  # of reasoning, if the tokenizer describes them
    thinking_key: str | None  # where the template takes a message's thinking, if not in its content
    write_call: Callable[[Message], tuple[str, str]]  # see `written_call`
    needs_calls: bool = False  # whether the template takes a result only after a call that it has written itself


class Conversation:
    """`context` is what the engine is given for the next turn. `messages` is the whole chat, for rewards and logs."""

    def __init__(
        self, opening: list[Message], row: list[Message], render: Render, dialect: Dialect, stops: Collection[int]
    ) -> None:
        """`row` is the opening as the data has it. What the environment has added to that stays plain text."""
        self._render, self._stops = render, stops
        self._dialect, self._codec, self._format = dialect, dialect.codec, dialect.tool_format
        self.messages = list(opening)
        self._outline = [message if message in row else self._escaped(message, row) for message in opening]
        self._turns: list[_Turn] = []
        self._calls: dict[str, str] = {}  # the placeholder of each turn that the template writes as calls
        self._encoded: dict[tuple[str, int | None], list[int]] = {}
        self._remainders: dict[tuple[int, int], list[int]] = {}
        self._build_context()

    def fork(self, render: Render | None = None, dialect: Dialect | None = None) -> "Conversation":
        """A copy to go on with, perhaps with other tools. Without any, earlier calls are still written as they were."""
        other = copy.copy(self)
        other.messages, other._outline, other._turns = list(self.messages), list(self._outline), list(self._turns)
        other._calls, other._remainders, other._render = (
            dict(self._calls),
            dict(self._remainders),
            render or self._render,
        )
        if dialect:
            other._format, other._dialect = (
                dialect.tool_format,
                dialect if dialect.tool_format.schemas else self._dialect,
            )
        return other

    def add_turn(self, token_ids: Sequence[int], finished: bool) -> Action:
        """Records what was sampled from `context`. `finished` is whether it ended before the limit."""
        ids = numpy.asarray(token_ids).tolist()
        stopped = finished and bool(ids) and ids[-1] in self._stops
        text = self._codec.decode(ids[:-1] if stopped else ids)

        # The turn may have been begun for the model: by the prompt's last message, or by the template with <think>.
        prefilled, markers = is_prefilled(self._outline), self._dialect.markers
        prefill = self.messages.pop()["content"] if prefilled else ""
        begun = self._outline.pop()["content"] if prefilled else opening_of(self._last_text, markers)
        thought, end = _split_thinking(begun, text, markers)
        start = sum(map(len, thought or ()))
        content, calls = self._format.read(text[start:end])
        well_formed = [call for call in calls if call.error is None]
        # A malformed call stays in the text, as it would otherwise be missing from the logs.
        shown = text
        if calls and well_formed == calls:
            shown = (text[:start] + content + text[end:]).strip()
        self.messages.append(as_message(prefill + shown, well_formed))

        self._outline.append(self._placeholder(thought, begun if thought or prefilled else "", prefilled))
        self._turns.append(_Turn(ids, ids[-1] if stopped else None, self._last_text, thought))
        return Action(text, calls)

    def add_replies(self, messages: list[Message], max_tokens: int) -> int:
        """Adds the answers to the last turn, and builds the next context. Returns how many of them were cut."""
        cut = partial(self._codec.cut, max_tokens=max_tokens)
        contents = [cut_around_marks(message["content"], cut) for message in messages]
        if self._dialect.needs_calls and (results := [message for message in messages if message["role"] == "tool"]):
            self._outline_calls(results)
        for message, content in zip(messages, contents, strict=True):
            self.messages.append(message | {"content": NOT_TEXT.sub("\ufffd", content)})
            self._outline.append(self._escaped(self.messages[-1], []))
        self._build_context()
        return sum(content != message["content"] for message, content in zip(messages, contents, strict=True))

    def outline(self) -> str:
        """What the template writes, with a placeholder for each turn."""
        rendered = self._render(self._outline)
        for written, placeholder in self._calls.items():
            rendered = rendered.replace(written, placeholder)
        return rendered

    def _escaped(self, message: Message, row: list[Message]) -> Message:
        """The message as plain text, except for a start that is one of the row's own messages."""
        content = message.get("content") or ""
        own = max(
            (m["content"] for m in row if m.get("content") and content.startswith(m["content"])), key=len, default=""
        )
        # A tool's name comes from the model, and some templates write it.
        name = {"name": self._codec.escape(message["name"])} if message.get("name") else {}
        return message | name | {"content": own + self._codec.escape(content[len(own) :])}

    def _placeholder(self, thought: _Thinking | None, begun: str, prefilled: bool) -> Message:
        """The turn for the outline. Its thinking has a mark of its own, to show whether the template keeps it."""
        answer = f"{ANSWER}{len(self._turns)}{ANSWER}"
        if not thought:
            return as_message(begun + answer, [])
        thinking, key = THINKING if thought.thinking else "", self._dialect.thinking_key
        if key and not prefilled and thought.close.strip() in self._dialect.template:  # and not tags of the prompt's
            return as_message(answer, []) | {key: thinking}
        return as_message(begun + thought.open + thinking + thought.close + thought.space + answer, [])

    def _outline_calls(self, results: list[Message]) -> None:
        """Gives the template a call for each result. What it writes of them is then replaced by the whole turn."""
        number, names = len(self._turns) - 1, [self._codec.escape(result.get("name") or "tool") for result in results]
        answer = f"{ANSWER}{number}{ANSWER}"
        message = self._outline[-1] = as_message("", [ToolCall(name, {"turn": answer}) for name in names])
        for place, call in enumerate(message["tool_calls"]):
            call["id"] = f"t{number:04}c{place:03}"
        self._calls[self._dialect.write_call(message)[0]] = answer
        self._turns[-1] = replace(self._turns[-1], thought=None)

    def _build_context(self) -> None:
        rendered, ids, position, stop = self.outline(), [], 0, None
        for place in _PLACEHOLDER.finditer(rendered):
            number = int(place["turn"])
            before, sampled = self._as_kept(number, rendered[position : place.start()], bool(place["thinking"]))
            ids += self._encode(before, stop, position == 0) + sampled
            position, stop = place.end(), self._turns[number].stop
        self._last_text = rendered[position:]
        self.context = numpy.array(ids + self._encode(self._last_text, stop, position == 0), dtype=numpy.int32)

    def _as_kept(self, number: int, before: str, has_thinking: bool) -> tuple[str, list[int]]:
        """The text to put before a turn, and those of its ids that the template keeps."""
        turn = self._turns[number]
        thought, sampled_after = turn.thought, turn.before.rstrip()
        if before.startswith(sampled_after):
            # Whatever else the template writes here, such as <think>, the model has written in its own way.
            keeps_empty_thinking = thought and not thought.thinking and thought.close in before[len(sampled_after) :]
            if not thought or has_thinking or keeps_empty_thinking:
                return turn.before, turn.ids
        if not thought:
            return before, turn.ids
        offset = len(thought.open) if has_thinking else sum(map(len, thought))
        if not has_thinking and before.endswith(thought.space):  # The template has left it in, so its ids can stay.
            before, offset = before.removesuffix(thought.space), offset - len(thought.space)
        if (number, offset) not in self._remainders:
            self._remainders[number, offset] = self._codec.ids_from(turn.ids, offset)
        return before, self._remainders[number, offset]

    def _encode(self, text: str, stop: int | None, opens_context: bool) -> list[int]:
        """The template's text between two turns. It starts with the end of a turn, which the model may have written."""
        if (text, stop) not in self._encoded:
            ids = self._codec.encode(text, opens_context)
            if stop is not None and stop in ids and not self._codec.decode(ids[: ids.index(stop)]).strip():
                ids = ids[ids.index(stop) + 1 :]
            self._encoded[text, stop] = ids
        return self._encoded[text, stop]


class Conversations:
    """Starts the conversations of the sources that `encoder.use_tools` was told of."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder, self.tokenizer = encoder, encoder.tokenizer
        self._dialect, self._format = lru_cache(256)(self._make_dialect), lru_cache(256)(self._make_format)

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.tokenizer)

    @cached_property
    def agents_codec(self) -> Codec:
        """An agent writes the model's own tags into its prompts, and a server would give the model those tokens."""
        return Codec(self.tokenizer, only_special=True)

    def start(self, problem: Problem, opening: list[Message], stops: Collection[int]) -> Conversation:
        """`opening` is the row's `messages`, as the environment's reset has left them."""
        render = partial(self.encoder.render_chat, problem)
        return Conversation(opening, self.encoder.messages(problem), render, self.dialect(problem), stops)

    def dialect(self, problem: Problem, tool_format: ToolFormat | None = None) -> Dialect:
        """The first call for a format tries the chat template, and may refuse that. By default it is the source's."""
        found = tool_format or self.encoder.tool_format(problem)
        return self._dialect(found, json.dumps(problem.layout.source.chat_template_kwargs))

    def agents_dialect(self, problem: Problem, tools: list[Schema], has_calls: bool) -> Dialect:
        """An agent names its tools in each call. One that names none may still have earlier calls in its chat."""
        assert problem.layout.environment
        name, variables = problem.layout.environment.settings.tool_format, problem.layout.source.chat_template_kwargs
        found = self._format(name, json.dumps(tools), json.dumps(variables))
        if (
            has_calls
            and not tools
            and self._format(name, json.dumps([SAMPLE_TOOL]), json.dumps(variables)).name == "plain"
        ):
            found = _PLAIN_WITHOUT_TOOLS
        return replace(self._dialect(found, json.dumps(variables)), codec=self.agents_codec)

    def _make_format(self, name: str, tools: str, variables: str) -> ToolFormat:
        return find_format(name, json.loads(tools), self.tokenizer, json.loads(variables))

    def _make_dialect(self, found: ToolFormat, variables: str) -> Dialect:
        render = partial(self.encoder.apply_template, variables=json.loads(variables), tool_format=found)
        write = partial(written_call, lambda *chat, prompt=False: render(list(chat), goes_on=prompt))
        markers = described_markers(getattr(self.tokenizer, "response_template", None))
        key, template = _find_thinking_key(self.tokenizer, json.loads(variables)), str(self.tokenizer.chat_template)
        return _check_second_turn(render, Dialect(self.codec, found, template, markers, key, write))


def _split_thinking(begun: str, text: str, markers: Markers | None) -> tuple[_Thinking | None, int]:
    """The thinking that the text closes, and where any that it leaves open begins."""
    thoughts, shift = find_thoughts(begun + text, "", markers), len(begun)
    end = max(thoughts[-1].start - shift, 0) if thoughts and not thoughts[-1].closed else len(text)
    if not (closed := [thought for thought in thoughts if thought.closed and thought.close >= shift]):
        return None, end
    first, close, after = closed[0], closed[-1].close - shift, closed[-1].end - shift
    inside = max(first.inside - shift, 0) if not text[: max(first.start - shift, 0)].strip() else 0
    thinking, space = text[inside:close].lstrip(), _AFTER_THOUGHT.findall(text[after : after + 200])[0]
    return _Thinking(text[: close - len(thinking)], thinking, text[close:after], space), end


def _find_thinking_key(tokenizer: Any, variables: dict[str, Any]) -> str | None:
    """The key of a message from which the chat template reads the model's thinking."""
    for key in THINKING_KEYS:
        chat = [QUESTION, as_message("Hello again", []) | {key: THINKING}]
        with contextlib.suppress(*TEMPLATE_ERRORS):  # _check_second_turn reports it
            if THINKING in tokenizer.apply_chat_template(chat, tokenize=False, **variables):
                return key
    return None


def _check_second_turn(render: Render, dialect: Dialect) -> Dialect:
    """Refuses a template that does not show a turn and then the reply to it. It may need to be given the calls."""
    name = next(iter(dialect.tool_format.functions), None)
    reply = {"role": "tool", "name": name, "content": WORD} if name else {"role": "user", "content": WORD}
    has_own_calls = bool(name) and dialect.tool_format.name != "plain"

    def shows(dialect: Dialect, rounds: int) -> bool:
        conversation = Conversation([QUESTION], [QUESTION], render, dialect, ())
        for _ in range(rounds):
            conversation.add_turn([], True)
            conversation.add_replies([reply], 100)
        return bool(re.fullmatch(rf"(?s)(?:.*?{ANSWER}\d{ANSWER}.*?{WORD}){{{rounds}}}.*", conversation.outline()))

    for candidate in [dialect, replace(dialect, needs_calls=True)] if has_own_calls else []:
        with contextlib.suppress(*TEMPLATE_ERRORS):
            if shows(candidate, 2):
                return candidate
    fix = PLAIN_FIX if has_own_calls else "Give another template as data.chat_template."
    try:
        if shows(dialect, 1):
            return dialect
    except TEMPLATE_ERRORS as error:
        raise InputError(f"The chat template fails on an episode's second turn: {error}. {fix}") from error
    raise InputError(f"The chat template leaves out an episode's first turn, or the reply to it. {fix}")
