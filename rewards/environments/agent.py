"""What an agent's processes do. Each fork runs the agent once, with an address and a key of its own.

Agents often make their client as they are imported, when it reads the key. So the user's files are imported anew in
each episode, and the parent imports only the libraries that they use.
"""

import contextlib
import importlib
import inspect
import json
import os
import reprlib
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from rewards.environments.episode import seed_all
from rewards.environments.records import AGENT, Description, Result, Start
from rewards.environments.tools import awaited
from rewards.forms import SampleForm, as_number
from rewards.importing import find_function, release_package_name, with_variables
from rewards.records import RewardSetupError
from rewards.worker import limit_memory

GIVEN = ("prompt", "messages", "base_url", "api_key")
LONGEST_RESULT = 2**20  # characters
NOWHERE = "http://127.0.0.1:9/v1"  # until an episode begins
# The library would send every episode to its makers. Others trace only when they are told to.
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}


class Agent:
    """The public methods are the driver's tasks."""

    def __init__(self, request: dict[str, Any]) -> None:
        for name in ("asyncio", "cloudpickle", "numpy.random"):  # once, and numpy in time to be seeded
            importlib.import_module(name)
        release_package_name()
        self.request, self.settings = request, with_variables(request["settings"])
        os.environ.update(QUIET | dict(os.environ))
        for name in ("NO_PROXY", "no_proxy"):  # or a proxy would be sent the calls
            os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))
        self._prepare()

    def describe(self) -> dict[str, Any]:
        form = SampleForm(function := self._load())
        named = [each for each in form.named if each.name not in GIVEN]
        needs = tuple(each.name for each in named if each.default is each.empty)
        returns = inspect.signature(function).return_annotation
        gives_reward = getattr(returns, "__name__", returns) in ("float", "int", "bool")
        return vars(Description(AGENT, [], False, gives_reward, needs, tuple(p.name for p in named), form.takes_all))

    def play(self, fields: dict[str, Any], base_url: str, api_key: str) -> dict[str, Any]:
        start = Start(**fields)
        self._point_at(base_url, api_key)
        seed_all(start.group_seed)  # so that a group's episodes draw the same task
        function = self._load()
        limit_memory(self.request["memory"])
        own = {"prompt": start.prompt, "answer": start.answer, "messages": start.messages}
        form, address = SampleForm(function), {"base_url": base_url, "api_key": api_key}
        own |= {name: value for name, value in address.items() if form.asks_for(name)}
        return vars(_as_result(awaited(form.call_with(start.columns, own))))

    def _prepare(self) -> None:
        """What the parent does once for all episodes."""
        self._point_at(NOWHERE, "none")
        _import_libraries_of(self._load)

    def _point_at(self, base_url: str, api_key: str) -> None:
        os.environ.update(OPENAI_BASE_URL=base_url, OPENAI_API_BASE=base_url, OPENAI_API_KEY=api_key)

    def _load(self) -> Callable[..., Any]:
        if command := self.request["command"]:
            if not shutil.which(command[0]):
                raise RewardSetupError(f"there is no program {command[0]!r}. Install it, or give its path")
            words, settings = with_variables(command), self.settings
            return lambda **row: _run(words, row | settings)
        function = find_function(self.request["agent"])
        try:
            inspect.signature(function).bind_partial(**self.settings)
        except TypeError as error:
            raise RewardSetupError(f"its `settings` do not fit the agent: {error}") from error
        return partial(function, **self.settings)


def _import_libraries_of(load: Callable[[], Callable[..., Any]]) -> None:
    """A fork loads the agent, and lists the installed modules that this has brought in, without the agent's own.

    It also gives the variables that the agent has set. A library may read those as it is imported, as for its tracing.
    """
    with tempfile.TemporaryFile("w+") as listing:
        if (pid := os.fork()) == 0:
            try:
                function = load()
                own = str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
                installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
                files = {
                    name: str(getattr(each, "__dict__", {}).get("__file__"))
                    for name, each in sys.modules.copy().items()
                }
                names = [name for name, file in files.items() if file.startswith(installed) or "site-packages" in file]
                json.dump([dict(os.environ), [name for name in names if name.partition(".")[0] != own]], listing)
                listing.flush()
            finally:
                os._exit(0)  # `describe` reports any error
        os.waitpid(pid, 0)
        listing.seek(0)
        variables, names = json.loads(listing.read() or "[{}, []]")
    os.environ.update(variables)
    for name in names:
        with contextlib.suppress(Exception):  # some modules have names by which they cannot be imported
            importlib.import_module(name)
    if "openai" in sys.modules:
        warm_openai()


def warm_openai() -> None:
    """Its client imports modules and builds its types at the first call, which would take each episode a second."""
    import httpx2
    import openai

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "tool_calls": [call]}}
    reply = {"id": "1", "created": 0, "model": "m", "object": "chat.completion", "choices": [choice], "usage": {}}
    with contextlib.suppress(Exception):  # another version may differ, and is then only slower
        openai.OpenAI(api_key="none").close()
        transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply))
        http: Any = httpx2.Client(transport=transport)  # the older openai that verifiers installs declares another type
        with openai.OpenAI(api_key="none", http_client=http) as client:
            chat: list[Any] = [{"role": "user", "content": ""}]
            tools: Any = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
            for _ in range(2):
                message = client.chat.completions.create(model="m", messages=chat, tools=tools).choices[0].message
                chat += [message, {"role": "tool", "tool_call_id": "1", "content": ""}]


def _run(command: list[str], row: dict[str, Any]) -> Result:
    """Its output goes into files. With pipes, a child that it leaves behind would keep this waiting."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        given.write(json.dumps(row, default=str).encode() + b"\n")
        given.seek(0)
        if status := subprocess.run(command, stdin=given, stdout=output, stderr=errors, check=False).returncode:
            raise RuntimeError(f"{command[0]} ended with status {status}: {' '.join(_end_of(errors, 2000).split())}")
        return Result(line=_end_of(output, LONGEST_RESULT).rstrip().rpartition("\n")[2])


def _end_of(file: Any, size: int) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
    return file.read().decode(errors="replace")


def _as_result(value: Any) -> Result:
    if isinstance(value, Result):
        return value
    if isinstance(value, str):
        return Result(completion=value[-LONGEST_RESULT:].encode(errors="replace").decode())
    if value is not None and as_number(value) is None:
        raise TypeError(f"it returned {reprlib.repr(value)}, and must return a text, a finite number or None")
    return Result(reward=as_number(value))
