"""Turns a problem into the token ids that the model expects, with the prompt template and the chat template."""

import contextlib
import functools
import re
import reprlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config.data import DataSettings, Example, Source, check_template_kwargs, is_template_text
from grpo.data.call_style import TEMPLATE_ERRORS, WORD, CallStyle, as_message, find_style, is_prefilled
from grpo.data.columns import Messages, parse_cell, without_nulls
from grpo.data.image_tokens import ImageTokens, shown_in
from grpo.data.pictures import PLACE
from grpo.data.problems import Problem, shown_prompt
from grpo.data.template import fill_template
from grpo.data.tool_calls import Schema, ToolFormat, find_format
from grpo.errors import InputError
from rewards.environments.records import ToolCall
from rewards.records import find_column
from rollout_workers.types import Image, Ints

_VARIABLES_COLUMN = "chat_template_kwargs"
_BATCH = 512  # problems that are tokenized at once
_MARKER = re.compile(r"<(?!/?think>)[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True, slots=True)
class Prompt:
    problem: Problem
    token_ids: Sequence[int]  # four bytes each, as a million prompts may be held
    images: tuple[Image, ...] = ()


class PromptEncoder:
    def __init__(self, settings: DataSettings, tokenizer: Any, images: ImageTokens | None = None) -> None:
        """`images` is None in a run without any."""
        _use_own_template(settings, tokenizer)
        self.tokenizer, self.images = tokenizer, images
        self._variables = settings.chat_template_kwargs
        self._noted: set[str] = set()
        self._formats: list[tuple[Source, ToolFormat]] = []  # for the sources that have an environment
        self.chat = bool(tokenizer.chat_template) if settings.chat is None else settings.chat
        system = any(s.system_prompt is not None for s in settings.sources(False) + settings.sources(True))
        if not tokenizer.chat_template and (settings.chat or system):
            raise InputError(
                f"{'data.chat' if settings.chat else 'data.system_prompt'} needs a chat template, and this model's "
                "tokenizer has none. Remove it and use data.prompt_template, give one as data.chat_template, or "
                "choose an instruction-tuned model."
            )
        # Of the special tokens that the tokenizer adds, only those in front (BOS) are kept, as an EOS would end the
        # prompt. A chat template writes BOS itself, if the model wants one.
        special = tokenizer("a", return_special_tokens_mask=True)
        self._bos_ids = [] if self.chat else special["input_ids"][: special["special_tokens_mask"].index(0)]
        self._markers = _TurnMarkers(tokenizer, settings.chat_template_kwargs) if self.chat else None

    def encode(self, problems: Sequence[Problem]) -> Iterator[Prompt]:
        for start in range(0, len(problems), _BATCH):
            batch = problems[start : start + _BATCH]
            options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
            encoded = self.tokenizer([self._render(problem) for problem in batch], **options)["input_ids"]
            for problem, ids in zip(batch, encoded, strict=True):
                ids = ids if ids[: len(self._bos_ids)] == self._bos_ids else self._bos_ids + ids
                yield Prompt(problem, array("I", ids), self.images_in(problem, ids))

    def images_in(
        self, problem: Problem, token_ids: Sequence[int] | Ints, messages: Messages | None = None
    ) -> tuple[Image, ...]:
        """The places of the images in a context, which is the problem's prompt or has those `messages`."""
        if not self.images:
            return ()
        shown = shown_in(messages or self.messages(problem), problem.pictures) if problem.pictures else []
        return self.images.place(token_ids, shown, problem.origin)

    def unused_variables(self, problems: Sequence[Problem]) -> list[str]:
        """One note for each variable that the template never reads, as a misspelt one would go unnoticed."""
        read = set(re.findall(r"\w+", str(self.tokenizer.chat_template))) if self.chat else set()
        unused = {name for problem in problems for name in _template_variables(problem)} - read - self._noted
        self._noted |= unused
        cause = "the chat template has no such variable" if self.chat else "no chat template is in use"
        return [f"{name} in chat_template_kwargs has no effect, as {cause}." for name in sorted(unused)]

    def unused_tools(self, problems: Sequence[Problem]) -> list[str]:
        """A note, once, if some rows have tools that the model is not shown."""
        with_tools = [problem for problem in problems if _tools_cell(problem) is not None]
        if not with_tools or "tools column" in self._noted:
            return []
        first = next((problem for problem in with_tools if not _row_tools(problem)), with_tools[0])
        if first.layout.environment and first.layout.environment.settings.is_agent:
            return []  # the agent may pass them on
        if self._shown_tools(first):
            cause = "it is shown the environment's tools in their place"
        elif not _row_tools(first):
            cause = "they are not a list of definitions. Write each as a JSON schema"
        elif not self.chat or self.render_chat(first) == self.render_chat(first, with_tools=False):
            cause = "the chat template ignores them" if self.chat else "no chat template is in use"
            cause += ". Give one that takes `tools` as data.chat_template"
        else:
            return []
        self._noted.add("tools column")
        return [f"the model is not shown the `tools` of {first.origin} or of rows like it, as {cause}."]

    def use_tools(self, source: Source, schemas: list[Schema], tool_format: str = "auto") -> None:
        """Makes the source's prompts the openings of episodes, which show these tools. Call it before `encode`."""
        if not self.chat:
            raise InputError(
                "An environment needs a chat template, to lay out its turns, and none is in use. Leave data.chat "
                "unset, and choose an instruction-tuned model or give a template as data.chat_template."
            )
        variables = source.chat_template_kwargs
        found = find_format(tool_format, schemas, self.tokenizer, variables)
        called = [call.name for example in source.examples or [] for call in example.calls or []]
        if schemas and (unknown := [name for name in called if name not in found.functions]):
            raise InputError(
                f"data.examples call {unknown[0]}, but the tools of {source.title} are {', '.join(found.functions)}. "
                "Correct the name, or give that source its own examples."
            )
        self._formats.append((source, found))

    def messages(self, problem: Problem, with_calls: bool = False) -> Messages:
        """The row's chat, with the system prompt, the worked examples and the prompt template."""
        given = problem.content if isinstance(problem.content, list) else [{"role": "user", "content": problem.content}]
        # Parquet gives every message the keys that any has, and a template may ask only whether a key is there.
        messages: Messages = [{key: value for key, value in m.items() if value is not None} for m in given]
        messages = without_nulls(messages) if problem.layout.is_arrow else messages
        if message := next((m for m in reversed(messages) if m["role"] == "user"), None):
            message["content"] = _apply_prompt_template(message["content"], problem, bool(self.images))
            if self._markers and self._markers.are_in(message["content"]):
                raise InputError(
                    f"{problem.origin}: the prompt has the chat template's {self._markers.end_of_turn} already, and "
                    "would get the template twice. Set data.chat to false to use texts as they are, or remove it."
                )
        if (system := problem.layout.source.system_prompt) is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        first = 1 if messages[0]["role"] == "system" else 0
        with_calls = with_calls or self._shown_tools(problem) is not None
        examples = _examples(problem, bool(self.images))
        messages[first:first] = [m for example in examples for m in _as_turns(*example, with_calls)]
        if messages[-1]["role"] == "assistant" and messages[-1].get("tool_calls") and not messages[-1]["content"]:
            raise InputError(f"{problem.origin}: the prompt ends with a tool call. Add its result, or remove it.")
        return messages

    @functools.cached_property
    def _takes_only_parts(self) -> bool:
        """Some templates for images write nothing of a message whose content is a plain text, and raise no error."""

        def shows(content: Any) -> bool:
            chat = [{"role": "user", "content": content}]
            return WORD in self.tokenizer.apply_chat_template(chat, tokenize=False, **self._variables)

        with contextlib.suppress(*TEMPLATE_ERRORS):  # rendering a row reports the error
            return not shows(WORD) and shows([{"type": "text", "text": WORD}])
        return False

    @functools.cached_property
    def _call_style(self) -> CallStyle:
        return find_style(self.tokenizer, self._variables)

    def tool_format(self, problem: Problem) -> ToolFormat | None:
        """It is None unless the row has an environment."""
        own = problem.layout.source
        return next((found for source, found in self._formats if source is own or source == own), None)

    def _shown_tools(self, problem: Problem) -> ToolFormat | None:
        return found if (found := self.tool_format(problem)) and found.schemas else None

    def _render(self, problem: Problem) -> str:
        if self.chat:
            return self.render_chat(problem)
        if isinstance(problem.content, str) and not problem.pictures:
            shown = (f"{question}{example.completion}\n\n" for question, example in _examples(problem))
            return "".join(shown) + _apply_prompt_template(problem.content, problem)
        raise InputError(
            f"{problem.origin} holds {'an image' if problem.pictures else 'chat messages'}, but no chat template is in "
            "use. Choose a model that has one and leave data.chat unset, or give plain texts."
        )

    def render_chat(
        self, problem: Problem, messages: Messages | None = None, with_tools: bool = True, goes_on: bool = True
    ) -> str:
        messages, variables = messages or self.messages(problem), _template_variables(problem)
        variables = variables | {"tools": (with_tools and _row_tools(problem)) or variables.get("tools")}
        return self._applied(problem, messages, variables, self._shown_tools(problem), goes_on)

    def render_call(self, problem: Problem, tool_format: ToolFormat, messages: Messages) -> str:
        """An agent's call shows only the tools that it names."""
        return self._applied(problem, messages, _template_variables(problem), tool_format, goes_on=True)

    def _applied(
        self, problem: Problem, messages: Messages, variables: dict[str, Any], tools: ToolFormat | None, goes_on: bool
    ) -> str:
        try:
            if not (self.images and (shown := shown_in(messages, problem.pictures))):
                return self.apply_template(messages, variables, tools, goes_on)
            with_parts = functools.partial(self.images.with_parts, known=problem.pictures)
            rendered = self.apply_template(messages, variables, tools, goes_on, with_parts)
            return self.images.expand(rendered, shown, problem.origin)
        except TEMPLATE_ERRORS as error:
            raise InputError(f"{problem.origin}: the model's chat template refuses these messages: {error}") from error

    def apply_template(
        self,
        messages: Messages,
        variables: dict[str, Any],
        tool_format: ToolFormat | None,
        goes_on: bool = True,
        with_parts: Callable[[Messages], Messages] = list,
    ) -> str:
        tools = variables.get("tools") or None
        if tool_format:
            messages, tools = tool_format.for_template(messages)
        if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            messages = self._call_style.apply(messages)
        prefilled = goes_on and is_prefilled(messages)
        options = {
            "tools": tools,
            "add_generation_prompt": goes_on and not prefilled,
            "continue_final_message": prefilled,
        }
        messages = with_parts(messages)
        if self._takes_only_parts:
            messages = [_as_parts(message) for message in messages]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **variables | options)


def _as_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _use_own_template(settings: DataSettings, tokenizer: Any) -> None:
    """`data.chat_template` replaces the tokenizer's template, so it is saved with the trained model."""
    if (template := settings.chat_template) is None:
        return
    try:
        tokenizer.chat_template = template if is_template_text(template) else Path(template).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"data.chat_template: {error}. Give a UTF-8 file, or the Jinja template itself.") from error
    question = [{"role": "user", "content": WORD}]
    try:
        rendered = tokenizer.apply_chat_template(question, tokenize=False, **settings.chat_template_kwargs)
    except TEMPLATE_ERRORS as error:
        raise InputError(f"data.chat_template fails on a chat of one user message: {error}. Mend it.") from error
    if question[0]["content"] not in rendered:
        raise InputError("data.chat_template leaves the user's message out. It must write the `content` of `messages`.")


class _TurnMarkers:
    """Tells a text that has been through the tokenizer's chat template from one that only mentions a marker."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        chat, rendered = [{"role": "user", "content": WORD}], ""
        with contextlib.suppress(*TEMPLATE_ERRORS):  # rendering a row reports the error
            rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **variables)
        self.closing = rendered.partition(WORD)[2].strip()
        self.end_of_turn = next(iter(_MARKER.findall(self.closing)), None)

    def are_in(self, text: str) -> bool:
        if self.end_of_turn is None or self.end_of_turn not in text:
            return False
        return bool(_MARKER.match(text.lstrip())) or text.rstrip().endswith(self.closing)


def _apply_prompt_template(text: str, problem: Problem, run_has_images: bool = False) -> str:
    layout = problem.layout
    is_wrapped = layout.prompt_field and (layout.source.prompt_template is not None or layout.options.fields)
    return shown_prompt(text, problem, run_has_images) if is_wrapped else text


def _examples(problem: Problem, run_has_images: bool = False) -> list[tuple[str, Example]]:
    """Each worked example, after its question in the prompt template. An example has no columns but its prompt."""
    source, field = problem.layout.source, problem.layout.prompt_field or ("prompt",)
    template, examples = source.prompt_template or "{prompt}", source.examples or []
    template = "{prompt}" if problem.layout.is_templated else re.sub(r"\n?\{(?:choices|options)\}", "", template)
    template = PLACE.sub("", template) if run_has_images else template
    try:
        return [(fill_template(template, {"prompt": e.prompt, field[0]: e.prompt}), e) for e in examples]
    except KeyError as error:
        raise InputError(
            f"data.examples have no column {error}, which data.prompt_template needs. Remove the one or the other."
        ) from None


def _as_turns(question: str, example: Example, with_calls: bool) -> Messages:
    turns: Messages = [{"role": "user", "content": question}]
    for call in (example.calls or []) if with_calls else []:
        turns.append(as_message("", [ToolCall(call.name, call.arguments)]))
        turns.append({"role": "tool", "name": call.name, "content": call.result})
    return [*turns, as_message(example.completion, [])]


def _template_variables(problem: Problem) -> dict[str, Any]:
    """The config's variables for the chat template, overridden by the row's own."""
    shared = problem.layout.source.chat_template_kwargs
    cell = problem.cells.get(_column(_VARIABLES_COLUMN, problem.layout.columns))
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell
        return shared
    try:
        own = parse_cell(cell) if isinstance(cell, str) else cell  # a text, in a CSV file
        if not isinstance(own, dict):
            raise ValueError('write a mapping, such as {"enable_thinking": false}')
        # Parquet gives every row the keys that any has.
        return shared | check_template_kwargs({name: value for name, value in own.items() if value is not None})
    except ValueError as error:
        raise InputError(f"{problem.origin}: {_VARIABLES_COLUMN} is {reprlib.repr(cell)}: {error}.") from error


def _tools_cell(problem: Problem) -> Any:
    """The row's `tools` cell. It is None if it is empty, or if `data.prompt_template` shows it to the model."""
    if "{tools}" in (problem.layout.source.prompt_template or "").casefold():
        return None
    cell = problem.cells.get(_column("tools", problem.layout.columns))
    return None if cell != cell or cell in ("", "[]", "null", []) else cell  # NaN is unequal to itself


def _row_tools(problem: Problem) -> list[dict[str, Any]] | None:
    """The row's tool definitions, or None. It is never an empty list, for which some templates announce tools."""
    tools = _tools_cell(problem)
    if isinstance(tools, str):
        tools = parse_cell(tools)
    elif problem.layout.is_arrow:
        tools = without_nulls(tools)
    tools = [parse_cell(tool) if isinstance(tool, str) else tool for tool in tools] if isinstance(tools, list) else []
    return tools if tools and all(isinstance(tool, dict) for tool in tools) else None


@functools.cache
def _column(name: str, columns: tuple[str, ...]) -> str:
    return find_column(name, columns) or name
