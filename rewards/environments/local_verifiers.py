"""Keeps the library verifiers on this machine. Only a taskset's processes import this.

Left alone, it rents a sandbox for each episode, sends judges to a hosted model, and installs uv and its harness from
the network. It has no switches for that, so `confine` replaces three of its functions. Only its own commands upload.
"""

import asyncio
import contextlib
import importlib.metadata
import inspect
import logging
import multiprocessing
import os
import random
import re
import socket
import sys
import tempfile
import tomllib
import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mcp.server.mcpserver.exceptions import ToolError
from verifiers.v1 import runtimes
from verifiers.v1.clients import base as clients
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.mcp import launch

from rewards.records import RewardSetupError

NO_URL = "turned-off"  # no client can connect to this
CHAT = "chat-loop"  # stands for the program of the harness `null`
MESSAGES_FILE = "--initial-messages-file="
_chat: dict[str, Any] = {"__name__": CHAT}
_failures: Any = None


def confine() -> None:
    """Call it before a taskset is imported, as its default configs read the variable."""
    os.environ["PRIME_INFERENCE_URL"] = NO_URL  # it comes before the address in ~/.prime
    make_client = clients.build_async_httpx
    clients.build_async_httpx = lambda config: make_client(check_client(config))
    runtimes._runtime_cls = runtime_class
    launch.serve_in_runtime = lambda server, runtime, **channel: runtime.serve(server, **channel)
    exec(CHAT_PROGRAM_SOURCE, _chat)
    _chat["CONTEXT_OVERFLOW_MARKERS"] += ("max_turns_exceeded",)  # so that the rubric scores what there is by then


def check_client(config: Any) -> Any:
    if config.base_url == NO_URL or f".{urlsplit(config.base_url).hostname}".endswith(f".{PRIME_INFERENCE_HOST}"):
        raise RewardSetupError(
            "its judge would use verifiers' hosted inference, which is turned off. Give the judge the base_url of a "
            "server of your own, in environment.settings"
        )
    return config


def runtime_class(config: Any) -> type:
    if config.type != "subprocess":
        raise needs_sandbox(f"asks for the runtime {config.type}")
    return LocalRuntime


def needs_sandbox(reason: str) -> RewardSetupError:
    return RewardSetupError(
        f"the taskset {reason}, and verifiers' sandboxes and containers are turned off. Choose a taskset that needs "
        "none, or run it in your own sandbox as environment.command"
    )


class LocalRuntime(runtimes.SubprocessRuntime):
    """A new interpreter takes seconds to import its libraries. So the chat loop runs here, and tools in forks."""

    workdir: Path

    async def start(self) -> None:
        self.workdir, self.servers = Path(tempfile.mkdtemp(prefix="grpo-taskset-")), list[Any]()
        self.info.id = str(self.workdir)

    async def prepare_uv_script(self, script: str | bytes, env: Any = None, *, activate: bool = True) -> list[str]:
        if script == CHAT_PROGRAM_SOURCE:
            return [CHAT]
        _check_installed(text := script if isinstance(script, str) else script.decode())
        with tempfile.NamedTemporaryFile("w", suffix=".py", dir=self.workdir, delete=False) as file:
            file.write(text)
        return [sys.executable, file.name]

    async def run_program(self, argv: list[str], env: dict[str, str]) -> Any:
        if argv[0] != CHAT:
            return await super().run_program(argv, env)
        sys.argv = [re.sub(f"^{MESSAGES_FILE}", lambda _: f"{MESSAGES_FILE}{self.workdir}/", word) for word in argv]
        try:
            await _chat["main"]()
        except (Exception, SystemExit):
            return runtimes.ProgramResult(1, "", traceback.format_exc())
        return runtimes.ProgramResult(0, "", "")

    async def serve(self, server: Any, exposed: bool, state_url: str | None, state_secret: str) -> int:
        """Starts a server of tools, and returns its port."""
        port_file = self.workdir / f"port-{len(self.servers)}"
        variables = {"VF_STATE_URL": state_url or "", "VF_STATE_SECRET": state_secret, "TMPDIR": str(self.workdir)}
        variables |= {"MCP_HOST": "127.0.0.1", "MCP_PORT": "0", "MCP_PORT_FILE": str(port_file)}
        arguments = server, self.workdir, self.process_env(variables), random.getrandbits(64)
        self.servers.append(process := multiprocessing.get_context("fork").Process(target=_serve, args=arguments))
        process.start()
        while process.is_alive():
            with contextlib.suppress(OSError, ValueError):
                socket.create_connection(("127.0.0.1", port := int(port_file.read_text()))).close()
                return port
            await asyncio.sleep(0.02)
        raise RuntimeError(f"The server of {type(server).__name__} ended as it started.\n{tool_failures()}")

    async def teardown(self) -> None:
        for process in self.servers:
            process.kill()
            process.join()
        await super().teardown()


def _check_installed(script: str) -> None:
    """A script lists its packages as in PEP 723. A rubric might take its failure to import one for a wrong answer."""
    header = re.search(r"(?ms)^# /// script$(.*?)^# ///$", script)
    for wanted in tomllib.loads(re.sub(r"(?m)^#", "", header[1]) if header else "").get("dependencies", []):
        try:
            if ";" not in wanted:  # or it may be meant for another platform
                importlib.metadata.distribution(re.split(r"[^\w.-]", wanted)[0])
        except ModuleNotFoundError:
            raise RewardSetupError(f"a script needs a package, and none is fetched: pip install '{wanted}'") from None


def watch_tools() -> None:
    """Call it once in each episode. The servers of its tools write their tracebacks into this file."""
    global _failures
    _failures = tempfile.TemporaryFile("a+")  # noqa: SIM115


def tool_failures() -> str:
    _failures.seek(0)
    return str(_failures.read())


def _serve(server: Any, folder: Path, variables: dict[str, str], seed: int) -> None:
    os.environ.update(variables)
    os.chdir(folder)
    random.seed(seed)
    logging.disable()  # or MCP would announce each episode's server on the run's screen
    with_state = server._with_state
    server._with_state = lambda tool: with_state(_reporting(tool))
    try:
        server._serve()
    except Exception:
        _report()


def _reporting(tool: Callable[..., Any]) -> Callable[..., Any]:
    """MCP would only show the model an error, and a broken tool would pass for a hard task."""

    @wraps(tool)
    async def call(*arguments: Any, **named: Any) -> Any:
        try:
            result = tool(*arguments, **named)
            return await result if inspect.isawaitable(result) else result
        except ToolError:  # which is meant for the model
            raise
        except Exception:
            _report()
            raise

    return call


def _report() -> None:
    print(traceback.format_exc(), file=_failures, flush=True)
