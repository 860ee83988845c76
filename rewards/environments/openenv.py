"""An OpenEnv server as an environment. Its package conflicts with vLLM's `mcp`, so this speaks its protocol."""

import contextlib
import json
import re
import time
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import httpx2
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import connect

from rewards.environments.builtin_tools import ToolError
from rewards.environments.forms import Form, from_user, with_task
from rewards.environments.records import Message, Reply, Start, plain_copy
from rewards.environments.servers import RemoteTool, address, is_loopback, result_text
from rewards.environments.tools import ServerError, Tool, tool_message
from rewards.reasoning import without_reasoning

PROBE_SECONDS = 5  # for finding the limit on sessions, each of which makes an environment on the server
PATIENCE_SECONDS = 3  # the server needs a moment to free the session of an episode that was killed
JSON_REQUEST = "Give each action as a JSON object with this schema: {}"


class FullError(ServerError):
    """The server has no session to spare."""


class Session:
    """One connection, for which the server makes one environment."""

    def __init__(self, url: str, closing: contextlib.ExitStack) -> None:
        self.title = f"the OpenEnv server at {address(url)}"
        proxy: Any = None if is_loopback(url) else True
        try:
            # The driver has the deadlines. A server that is busy with a step may answer no ping.
            opening = connect(url, proxy=proxy, open_timeout=None, ping_interval=None, max_size=None)
            self.socket = closing.enter_context(opening)
        except (OSError, WebSocketException) as error:
            advice = "Check that it runs, and that environment.openenv ends with /ws"
            raise ServerError(f"{self.title} cannot be reached: {error}. {advice}.") from None
        closing.callback(self._close)
        with contextlib.suppress(ToolError):
            self.ask("state")  # a full server accepts the connection, and only then refuses

    def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Raises ToolError if the server finds the data malformed."""
        with contextlib.suppress(ConnectionClosed):  # its last message may say why
            self.socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data})))
        try:
            reply = json.loads(self.socket.recv())
        except ConnectionClosed:
            raise ServerError(f"{self.title} closed the connection during `{kind}`") from None
        if reply["type"] != "error":
            return reply["data"]
        error = reply["data"]
        if error["code"] == "CAPACITY_REACHED":
            raise FullError(
                f"{self.title} is full at {error['max_sessions']} sessions, and each episode needs one. Set "
                f"environment.max_concurrent to {error['max_sessions']}, less what others use, or raise the server's "
                "max_concurrent_envs."
            )
        if error["code"] == "VALIDATION_ERROR":
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.get("errors", []))
            raise ToolError(f"Error: {'; '.join(faults) or error['message']}")
        if kind == "state" and error["code"] == "EXECUTION_ERROR":  # it need not have one before `reset`
            return {}
        raise ServerError(f"{self.title} failed in `{kind}`: {error['message']}")

    def _close(self) -> None:
        """The server hangs up once it has freed the session, so the next episode finds room."""
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            self.socket.send(json.dumps({"type": "close"}))
            self.socket.recv(PATIENCE_SECONDS)


def check_capacity(url: str, sessions: int) -> None:
    """Raises FullError if the server cannot hold that many. Waiting would not do: episodes advance in rounds."""
    deadline = time.monotonic() + PROBE_SECONDS
    with contextlib.ExitStack() as closing:
        for _ in range(sessions):
            if time.monotonic() < deadline:
                Session(url, closing)


class OpenEnvForm(Form):
    """The action's schema decides what a turn is: calls of the server's tools, its one text field, or JSON."""

    name, reads_row = "openenv", True

    def __init__(self, url: str, settings: dict[str, Any], closing: contextlib.ExitStack) -> None:
        super().__init__()
        self.settings, self.session = settings, _wait_for_session(url, closing)
        self.schema = _action_schema(url)
        fields = self.schema["properties"]
        self.reads_text = bool(fields.keys() - {"type", "tool_name", "arguments"}) or fields.keys() == {"type"}
        is_text = [field.get("type") == "string" and not field.keys() & {"enum", "const"} for field in fields.values()]
        self.text_field = next(iter(fields)) if is_text == [True] else None

    @property
    def gives_reward(self) -> bool:
        return True

    def tools(self) -> list[Tool]:
        if self.reads_text:
            return []
        if not (listed := self.session.ask("step", {"type": "list_tools"})["observation"].get("tools")):
            raise ServerError(f"{self.session.title} lists no tools, and its action has no fields of its own")
        return [OpenEnvTool(self.session, tool) for tool in listed]

    def reset(self, start: Start) -> list[Message]:
        row = {name: cell for name, cell in start.columns.items() if cell is not None}
        data = {"seed": start.group_seed % 2**31} | plain_copy(row) | self.settings
        texts = [_observation_text(self.session.ask("reset", data)["observation"])]
        if self.reads_text and not self.text_field:
            texts.append(JSON_REQUEST.format(json.dumps(self.schema, ensure_ascii=False)))
        return with_task(start.messages, "\n\n".join(filter(None, texts)))

    def step(self, text: str) -> Reply:
        if not self.reads_text:
            return super().step(text)
        text = without_reasoning(text)
        try:
            result = self.session.ask("step", {self.text_field: text} if self.text_field else _last_object(text))
        except ToolError as error:
            return Reply(from_user(error), tool_errors=1)
        return Reply(from_user(_observation_text(result["observation"])), result["reward"], bool(result["done"]))


class OpenEnvTool(RemoteTool):
    """A call is a step, so it may give a reward and end the episode."""

    gives_reward = True

    def __init__(self, server: Session, listed: dict[str, Any]) -> None:
        super().__init__(listed["name"], listed["description"], listed["input_schema"])
        self.server = server

    def answer(self, arguments: dict[str, Any], session: SimpleNamespace) -> Reply:
        step = self.server.ask("step", {"type": "call_tool", "tool_name": self.name, "arguments": arguments})
        seen, errors = step["observation"], 0
        try:
            if seen.get("error"):
                raise ToolError(f"Error: {seen['error']['message']}")
            result = seen.get("result", seen)
            is_mcp = isinstance(result, dict) and isinstance(result.get("content"), list)
            text = result_text(result) if is_mcp else _value_text(result)
        except ToolError as error:  # the server may charge for it
            text, errors = str(error), 1
        return Reply([tool_message(self.name, text)], step["reward"], bool(step["done"]), errors)


def _wait_for_session(url: str, closing: contextlib.ExitStack) -> Session:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FullError):
            return Session(url, closing)
        time.sleep(0.2)
    return Session(url, closing)


def _action_schema(url: str) -> dict[str, Any]:
    """Only HTTP gives it. `metadata` is left out: every action has that field, and it is not the model's to fill."""
    parts = urlsplit(url)
    path = f"{parts.path.rstrip('/').rpartition('/')[0]}/schema"
    where = parts._replace(scheme=parts.scheme.replace("ws", "http"), path=path).geturl()
    try:
        schema = httpx2.get(where, trust_env=not is_loopback(url), timeout=None).raise_for_status().json()["action"]
    except (httpx2.HTTPError, ValueError, KeyError) as error:
        raise ServerError(
            f"the OpenEnv server at {address(url)} gave no schema of its action ({type(error).__name__}). "
            "It must answer GET /schema beside /ws."
        ) from None
    schema["properties"] = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    return {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}


def _last_object(text: str) -> dict[str, Any]:
    found, end = None, 0
    for opening in re.finditer(r"\{", text):
        if opening.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                found, end = json.JSONDecoder().raw_decode(text, opening.start())
    if found is None:
        raise ToolError("Error: give the action as a JSON object.")
    return found


def _observation_text(observation: dict[str, Any]) -> str:
    """`metadata` often holds what the model must not see, so it is shown only if there is no other field."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    fields = fields or observation.get("metadata") or {}
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only
    return "\n".join(f"{name}: {_value_text(value)}" for name, value in fields.items() if value not in (None, ""))


def _value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
