"""The tools of MCP servers, through MCP's own client. Each episode's process opens its own sessions."""

import contextlib
import os
import shlex
from collections.abc import AsyncIterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import anyio
import httpx2
from anyio.abc import Process
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.client import stdio
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from rewards.environments.builtin_tools import ToolError
from rewards.environments.servers import RemoteTool, address, is_loopback, result_text
from rewards.environments.tools import ServerError, Tool
from rewards.records import BUSY_STATUSES

REFUSALS = (401, 403, 504, *BUSY_STATUSES)  # the tool has not answered, whatever the model gave it


async def _start_in_our_session(
    command: str, args: list[str], env: dict[str, str] | None = None, errlog: Any = None, cwd: Path | str | None = None
) -> Process:
    """MCP starts a server in a new session, whose processes would outlive a crash of the episode or the server."""
    return await anyio.open_process([command, *args], env=env, stderr=errlog, cwd=cwd)


stdio._create_platform_compatible_process = _start_in_our_session


def connect(servers: list[dict[str, Any]], closing: contextlib.ExitStack) -> list[Tool]:
    """Opens a session with each server, which lasts until `closing` is closed."""
    # The loop has a thread, so that it answers a server's pings while the model takes its turn.
    portal = closing.enter_context(start_blocking_portal())
    return [tool for server in servers for tool in Session(portal, **server).open(closing)]


class Session:
    def __init__(self, portal: BlockingPortal, command: list[str] | None, url: str, headers: dict[str, str]) -> None:
        self.portal, self.command, self.url, self.headers = portal, command, url, headers
        self.title = f"the MCP server `{shlex.join(command)}`" if command else f"the MCP server at {address(url)}"
        self.status = 200  # of the last POST. MCP's errors do not tell it.

    def open(self, closing: contextlib.ExitStack) -> list[Tool]:
        try:
            self.client = closing.enter_context(self.portal.wrap_async_context_manager(self._connected()))
            return self.portal.call(self._list_tools)
        except Exception as error:
            advice = "Try its command by hand" if self.command else "Check that it runs, and its url and headers"
            raise ServerError(f"{self.title} gave no session: {self._cause(error)}. {advice}.") from None

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            result = self.portal.call(self.client.call_tool, name, arguments)
        except MCPError as error:
            if isinstance(error, ConnectionClosedError | SessionNotFoundError) or self.status in REFUSALS:
                raise ServerError(f"{self.title} did not answer a call of {name}: {self._cause(error)}") from None
            raise ToolError(f"Error: {error}") from None  # as some servers answer wrong arguments
        return result_text(result.model_dump())

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        async with contextlib.AsyncExitStack() as stack:
            server: Any
            if self.command:
                server = StdioServerParameters(command=self.command[0], args=self.command[1:], env=dict(os.environ))
            else:
                http = httpx2.AsyncClient(
                    headers=self.headers,
                    timeout=None,  # the driver has the deadline
                    mounts={"all://": None, "http://": None, "https://": None} if is_loopback(self.url) else None,
                    event_hooks={"response": [self._note_status]},
                )
                await stack.enter_async_context(http)
                server = streamable_http_client(
                    self.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
                )
            yield await stack.enter_async_context(Client(server))

    async def _list_tools(self) -> list[Tool]:
        pages = [await self.client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await self.client.list_tools(cursor=pages[-1].next_cursor))
        return [McpTool(self, tool) for page in pages for tool in page.tools]

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.status = response.status_code

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return f"status {self.status}" if self.status >= 400 else str(error).rstrip(".") or type(error).__name__


class McpTool(RemoteTool):
    def __init__(self, server: Session, listed: Any) -> None:
        super().__init__(listed.name, listed.description, listed.input_schema)
        self.server = server

    def run(self, arguments: dict[str, Any], session: SimpleNamespace) -> tuple[str, None]:
        return self.server.call(self.name, arguments), None
