"""How a model is shown tools, and how its calls are read back. docs/environments.md lists the formats."""

import ast
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from grpo.data.call_style import (
    QUESTION,
    SAMPLE_CALL,
    SAMPLE_TOOL,
    TEMPLATE_ERRORS,
    WORD,
    as_message,
    find_style,
    written_call,
)
from grpo.errors import InputError
from rewards.environments.records import Message, ToolCall

Schema = dict[str, Any]
MAX_DEPTH = 64  # of a call's arguments. Pickle, JSON and templates all give up at some hundreds.
PLAIN_FIX = "Set environment.tool_format to plain, or give another template as data.chat_template."


class ToolFormat:
    """The model's own format, in which its chat template writes the tools, the calls and their results."""

    def __init__(self, name: str, schemas: list[Schema]) -> None:
        self.name, self.schemas = name, schemas
        self.functions = {function["name"]: function for function in (s.get("function", s) for s in schemas)}

    def for_template(self, messages: list[Message]) -> tuple[list[Message], list[Schema] | None]:
        """The messages and the tools that the chat template is given."""
        return messages, self.schemas or None

    def read(self, text: str) -> tuple[str, list[ToolCall]]:
        """`parse` for what a model has written, which can at worst be malformed."""
        try:
            content, calls = self.parse(text)
        except Exception:  # each parser fails in its own way
            return text, [_checked(None)]
        too_deep = f"the arguments are nested more than {MAX_DEPTH} levels deep"
        return content, [ToolCall(call.name, error=too_deep) if _is_deep(call.arguments) else call for call in calls]

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        """Splits a turn, without its thinking, into the calls and the text around them."""
        return text, []


def _is_deep(value: Any, room: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not room or any(_is_deep(item, room - 1) for item in (value.values() if isinstance(value, dict) else value))


def _checked(function: Any) -> ToolCall:
    """A parser hands on whatever the model wrote, which may be any JSON value, or a text that is no JSON."""
    name = function.get("name") if isinstance(function, dict) else None
    if not name or not isinstance(name, str):
        return ToolCall("", error="the call could not be read. Write the tool's name and arguments as you were shown")
    arguments = function.get("arguments", function.get("parameters", {}))
    if not isinstance(arguments, dict):
        return ToolCall(name, error="the arguments must be an object of names and values")
    return ToolCall(name, arguments)


def _response_template(opening: str, **call: Any) -> dict[str, Any]:
    calls = {"open_pattern": opening, "close": "</tool_call>", "repeats": True, **call}
    content = {"repeats": True, "join": "", "content_args": {"strip": False}}
    return {"start_anchor_pattern": "^", "fields": {"tool_calls": calls, "content": content}}


_JSON = {"content": "json", "content_args": {"allow_non_json": True}, "transform": {"function": "{content}"}}
_TAGS = {"content": "xml-inline", "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
# Most tokenizers have no `response_template` yet. A call without a name still matches, so that it counts as malformed.
RESPONSE_TEMPLATES = {
    "hermes": _response_template("<tool_call>", **_JSON),
    "qwen3_xml": _response_template(
        r"<tool_call>(?:\s*<function=(?P<name>[^>\n]+)>|(?P<name>))",
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        **_TAGS,
    ),
    "glm45": _response_template(
        r"<tool_call>\s*(?P<name>[\w.-]*)",
        content_args={"tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        **_TAGS,
    ),
    "llama3_json": _response_template(r'^\s*(?:<\|python_tag\|>\s*|(?=\{\s*"(?:name|type)"))', **_JSON),
}


class _TransformersFormat(ToolFormat):
    def __init__(self, name: str, schemas: list[Schema], tokenizer: Any) -> None:
        super().__init__(name, schemas)
        self._tokenizer = tokenizer

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        template = RESPONSE_TEMPLATES.get(self.name)  # None stands for the tokenizer's own
        message = self._tokenizer.parse_response(text, template, prefix="", tools=self.schemas)
        calls = [
            call.get("function", call) if isinstance(call, dict) else call for call in message.get("tool_calls", [])
        ]
        return message.get("content") or "", [_checked(call) for call in calls]


# In these formats no tag closes a call. JSON follows this opening: the arguments or, without a name, a list of calls.
MARKED_CALLS = {
    "mistral_json": r"\[TOOL_CALLS\]\s*(?:(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\])?",
    "harmony": r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\."
    r"(?P<name>[\w.-]*)[^{]{0,80}?<\|message\|>",
}


class _MarkedFormat(ToolFormat):
    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        content, calls = "", list[Any]()
        while opening := re.search(MARKED_CALLS[self.name], text):
            content, text = content + text[: opening.start()], text[opening.end() :].lstrip()
            value, end = json.JSONDecoder().raw_decode(text)
            calls += [{"name": opening["name"], "arguments": value}] if opening["name"] is not None else value
            text = text[end:].removeprefix("<|call|>")
        return content + text, list(map(_checked, calls))


@contextmanager
def _no_logging() -> Iterator[None]:
    """vLLM's parsers log a traceback for each malformed call, and a policy in training writes many."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(level)


class _VllmFormat(ToolFormat):
    def __init__(self, name: str, schemas: list[Schema], tokenizer: Any, sample_call: str) -> None:
        super().__init__(name, schemas)
        try:
            from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
            from vllm.tool_parsers import ToolParserManager
        except ImportError as error:
            raise InputError(f"environment.tool_format: {name} needs vLLM's parsers: {error}. {PLAIN_FIX}") from error
        if name not in (known := ToolParserManager.list_registered()):
            names = ", ".join(sorted({"auto", "plain", *RESPONSE_TEMPLATES, *MARKED_CALLS, *known}))
            raise InputError(f"environment.tool_format: there is no format {name!r}. Choose one of {names}.")
        tools = [{"type": "function", "function": function} for function in self.functions.values()]
        self._request = ChatCompletionRequest(messages=[], tools=tools)
        try:
            self._parser = ToolParserManager.get_tool_parser(name)(tokenizer, self._request.tools)
        except (RuntimeError, ValueError, ImportError) as error:
            raise InputError(f"environment.tool_format: {name} does not fit this model: {error} {PLAIN_FIX}") from error
        # These parsers take a malformed call for plain text, so it is known only by the tag that opens every call.
        self._opening = re.findall(r"^(?:<[^<>]+>|\[[A-Z_]+\])", sample_call)

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        with _no_logging():
            found = self._parser.extract_tool_calls(text, self._request)
        functions = [call.function for call in found.tool_calls]
        calls = [_checked({"name": f.name, "arguments": json.loads(f.arguments or "{}")}) for f in functions]
        if not calls:
            return text, [_checked(None) for tag in self._opening if tag in text]
        return found.content or "", calls


_PLAIN_CALL = re.compile(r"^[ \t]*call:[ \t]*(?P<name>[\w.-]*)", re.MULTILINE)
_BRACKET_OR_STRING = re.compile(r"""[()]|("{3}|'{3})[\s\S]*?\1|(["'])(?:\\.|(?!\2)[^\\\n])*\2""")


class PlainFormat(ToolFormat):
    """For templates that know no tools. A call is the line `call: name(arguments)`, and the user gives its result."""

    def __init__(self, schemas: list[Schema], has_system_role: bool = True) -> None:
        super().__init__("plain", schemas)
        self._has_system_role = has_system_role

    def for_template(self, messages: list[Message]) -> tuple[list[Message], None]:
        shown: list[Message] = []
        for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:  # They share a message, as some templates demand that the roles alternate.
                shown.append({"role": "user", "content": "\n".join(f"result: {m['content']}" for m in run)})
            else:
                shown += map(self._with_calls_as_text, run)
        if not self.schemas:
            return shown, None
        if shown[0]["role"] == "system":
            shown[0] = shown[0] | {"content": f"{shown[0]['content']}\n{self._instructions()}"}
        elif self._has_system_role:
            shown.insert(0, {"role": "system", "content": self._instructions()})
        else:
            shown[0] = shown[0] | {"content": f"{self._instructions()}\n\n{shown[0]['content']}"}
        return shown, None

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        content, calls, position = "", [], 0
        while start := _PLAIN_CALL.search(text, position):
            content += text[position : start.start()]
            if start["name"] and (end := _closing_bracket(text, start.end())):
                calls.append(self._read_call(start["name"], text[start.end() + 1 : end - 1].strip()))
            else:
                calls.append(ToolCall(start["name"], error="write the call as call: name(arguments)"))
                end = start.end()
            position = end
        return content + text[position:], calls

    def _parameters(self, name: str) -> dict[str, Any]:
        found = (self.functions.get(name, {}).get("parameters") or {}).get("properties") or {}
        return {key: schema if isinstance(schema, dict) else {} for key, schema in found.items()}  # `true` is one too

    def _instructions(self) -> str:
        lines = ["To use a tool, write call: name(arguments) and wait for the result. Tools:"]
        for name, function in self.functions.items():
            parameters = self._parameters(name)
            signature = ", ".join(f"{key}: {value.get('type', 'any')}" for key, value in parameters.items())
            lines.append(f"{name}({signature}) {function.get('description', '')}".rstrip())
            for key, value in parameters.items():
                choices = f"One of {value['enum']}." if "enum" in value else ""
                if about := f"{value.get('description', '')} {choices}".strip():
                    lines.append(f"- {key}: {about}")
        return "\n".join(lines)

    def _with_calls_as_text(self, message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        lines = [message["content"]] if message.get("content") else []
        for function in (call.get("function", call) for call in message["tool_calls"]):
            name, arguments = function["name"], function.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            bare = f"call: {name}({next(iter(arguments.values()), '')})"
            named = f"call: {name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
            lines.append(bare if self.parse(bare)[1] == [ToolCall(name, arguments)] else named)
        return {"role": "assistant", "content": "\n".join(lines)}

    def _read_call(self, name: str, written: str) -> ToolCall:
        parameters = self._parameters(name)
        arguments = _literal_arguments(written, list(parameters))
        if [value.get("type") for value in parameters.values()] == ["string"] and written:
            # The only argument is a text, so it needs no quotes. Small models get those wrong.
            (key,) = parameters
            return ToolCall(name, {key: quoted if isinstance(quoted := (arguments or {}).get(key), str) else written})
        if arguments is None and name in self.functions:
            return ToolCall(name, error=f"write the arguments as {', '.join(f'{k}=value' for k in parameters) or '()'}")
        return ToolCall(name, arguments or {})


def _closing_bracket(text: str, start: int) -> int | None:
    """The position after the bracket that closes the one at `start`."""
    depth = 0
    for piece in _BRACKET_OR_STRING.finditer(text, start) if text.startswith("(", start) else ():
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if depth == 0:
            return piece.end()
    return None


def _literal_arguments(written: str, names: list[str]) -> dict[str, Any] | None:
    """Arguments in Python's syntax, by position or by name. It is None unless all of them are JSON's kinds of value."""
    try:
        call = ast.parse(f"f({written})", mode="eval").body
        if not isinstance(call, ast.Call) or len(call.args) > len(names):
            return None
        nodes = [*zip(names, call.args, strict=False), *((keyword.arg, keyword.value) for keyword in call.keywords)]
        arguments = {name: ast.literal_eval(node) for name, node in nodes if name}
        return json.loads(json.dumps(arguments)) if len(arguments) == len(nodes) else None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def find_format(name: str, schemas: list[Schema], tokenizer: Any, variables: dict[str, Any]) -> ToolFormat:
    """The format that `environment.tool_format` asks for. A parser must read back a call that the template wrote."""

    def render(*messages: Message, tools: bool = True, prompt: bool = False) -> str:
        given = variables | {"tools": [SAMPLE_TOOL] if tools else None, "add_generation_prompt": prompt}
        return tokenizer.apply_chat_template(style.apply(list(messages)), tokenize=False, **given)

    def build(name: str, schemas: list[Schema]) -> ToolFormat:
        if name in RESPONSE_TEMPLATES or name == "response_template":
            return _TransformersFormat(name, schemas, tokenizer)
        return _MarkedFormat(name, schemas) if name in MARKED_CALLS else _VllmFormat(name, schemas, tokenizer, sample)

    if not schemas:
        return ToolFormat("none", [])
    style = find_style(tokenizer, variables)
    try:
        if name == "plain" or (name == "auto" and SAMPLE_CALL.name not in render(QUESTION)):
            return PlainFormat(schemas, _has_system_role(render))
        sample, _ = written_call(render, as_message("", [SAMPLE_CALL]))
    except TEMPLATE_ERRORS as error:
        raise InputError(f"The chat template fails on a tool call: {error}. {PLAIN_FIX}") from error
    own = ["response_template"] if getattr(tokenizer, "response_template", None) else []
    if name == "response_template" and not own:
        raise InputError("environment.tool_format: this tokenizer has no response_template. Set the format to auto.")
    for candidate in [*own, *RESPONSE_TEMPLATES, *MARKED_CALLS] if name == "auto" else [name]:
        if build(candidate, [SAMPLE_TOOL]).read(sample)[1] == [SAMPLE_CALL]:
            return build(candidate, schemas)
    cause = "none of the usual formats reads that" if name == "auto" else f"the format {name} does not read that"
    raise InputError(
        f"The chat template writes a tool call as {sample!r}, and {cause}. Set environment.tool_format to the name "
        "of vLLM's tool parser for this model, or to plain."
    )


def _has_system_role(render: Callable[..., str]) -> bool:
    try:
        return WORD in render({"role": "system", "content": WORD}, QUESTION, tools=False)
    except TEMPLATE_ERRORS:
        return False
