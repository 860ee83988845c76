"""MERGED: In a reward process: from where a reward is said to be, to something that can be called.

The program of a reward process: loads one reward, and answers calls until it is killed.

Only built-in types cross the connection, as the name `rewards` may be the user's own in here.
"""

import asyncio
import contextlib
import importlib
import importlib.util
import inspect
import os
import pickle
import random
import re
import resource
import signal
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from rewards.forms import MARKS, Sample, adapt
from rewards.records import VARIABLE, Outcome, Progress, RewardInput, RewardSetupError


def main(channel: int, lifeline: int) -> None:
    _start_watchdog(channel, lifeline)
    os.set_inheritable(channel, False)
    for stream in (sys.stdout, sys.stderr):  # whole lines, as a reward's processes all write to one place
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    with contextlib.suppress(EOFError, ConnectionError):  # the driver is gone
        _serve(Connection(channel))


def _serve(connection: Connection) -> None:
    order = connection.recv()
    sys.path[:] = order["path"]
    try:
        form = adapt(load_reward(order["kind"], order["source"], order["arguments"]), order["form"])
        signature = form.signature()
    except BaseException as error:
        is_explained = isinstance(error, RewardSetupError)
        _reply(connection, str(error) if is_explained else f"loading it failed:\n{_trace(error)}")
        return
    _limit_memory(order["memory"])
    _reply(connection, vars(signature))
    loop = asyncio.new_event_loop()  # one for good, as a reward may keep a client that is bound to it
    while True:
        task, items, progress = connection.recv()
        if task == "readable":
            outcomes = [Outcome(float(form.function.readable(gold))) for gold in items]  # type: ignore[attr-defined]
        else:
            outcomes = _score(
                form, [RewardInput(**item) for item in items], Progress(**progress), loop, order["timeout"]
            )
        _reply(connection, [vars(outcome) for outcome in outcomes])


def _reply(connection: Connection, message: object) -> None:
    for stream in (sys.stdout, sys.stderr):  # once it has its answer, the driver may kill this process
        with contextlib.suppress(ValueError, AttributeError):  # the reward has closed or replaced it
            stream.flush()
    connection.send(message)


def _start_watchdog(channel: int, lifeline: int) -> None:
    """Ends this process, and all that it has started, when the driver is gone.

    It is a process and no thread, as a reward that hangs in big-number arithmetic never lets a thread run.
    """
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        kill_process_tree(os.getpgrp())
    os.close(lifeline)


def kill_process_tree(leader: int) -> None:
    """Kills a reward process's group, and those of its descendants that have left the group."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(leader).children(recursive=True):
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(child.pid) != leader:
                    child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the group has ended already
        os.killpg(leader, signal.SIGKILL)


def _limit_memory(allowance: int) -> None:
    """Writable private memory is what is limited: a limit on address space would break CUDA and mapped files."""
    status = Path("/proc/self/status")
    if not status.exists():  # only Linux enforces the limit
        return
    used = 1024 * int(status.read_text().partition("VmData:")[2].split()[0])
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    limit = used + allowance if hard == resource.RLIM_INFINITY else min(used + allowance, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    with contextlib.suppress(OSError):  # a container may forbid it
        Path("/proc/self/oom_score_adj").write_text("1000")  # if the machine runs out, end this and not the learner


def _score(
    form: Sample, attempts: list[RewardInput], progress: Progress, loop: asyncio.AbstractEventLoop, timeout: float
) -> list[Outcome]:
    calls = [attempts] if form.batched else [[attempt] for attempt in attempts]
    results: list[Any] = []
    for call in calls:
        _seed(call[0].seed)
        try:  # outside the loop, as a plain function may run a loop of its own
            results.append(form.call(call, progress))
        except BaseException as error:
            results.append(_Failed(error))
    if any(map(inspect.isawaitable, results)):
        results = loop.run_until_complete(_await_all(results, timeout))
    return [
        outcome
        for call, result in zip(calls, results, strict=True)
        for outcome in ([result.outcome] * len(call) if isinstance(result, _Failed) else form.read(result, len(call)))
    ]


async def _await_all(results: Sequence[Any], timeout: float) -> list[Any]:
    async def settle(result: Any) -> Any:
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            return _Failed(error, late=deadline.expired())

    return await asyncio.gather(*map(settle, results))


class _Failed:
    def __init__(self, error: BaseException, late: bool = False) -> None:
        # torch reports a refused allocation as a RuntimeError.
        memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        traceback.clear_frames(error.__traceback__)  # gives back what the reward was holding
        gave_up = isinstance(error, TimeoutError | subprocess.TimeoutExpired)  # at a deadline of the reward's own
        kind = "timeout" if late or gave_up else "memory" if memory else "exception"
        self.outcome = Outcome(failure=kind, detail="" if late else _trace(error))


def _trace(error: BaseException) -> str:
    """The traceback, without the frames that only call the reward."""
    report = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(__file__)
    report.stack[:] = [
        frame for frame in report.stack if os.path.dirname(frame.filename) != ours and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()[-5000:]


def _seed(seed: int) -> None:
    """So that a reward which draws random numbers gives the same whichever process runs it."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def load_reward(kind: str, source: Any, arguments: dict[str, Any]) -> Callable[..., Any]:
    """`source` is a built-in's module:name, an entry point's group and name, a pickle, or a config's `function`."""
    arguments = _with_environment(arguments)
    if kind == "built-in":
        module, _, name = source.partition(":")
        return getattr(importlib.import_module(f"rewards.builtin.{module}"), name)(**arguments)
    # From here on the name `rewards` is free for the user's own file or package. Ours stays in use.
    for name in [name for name in sys.modules if name.partition(".")[0] == "rewards"]:
        del sys.modules[name]
    if kind == "entry point":
        found = entry_points(group=source[0])[source[1]].load()
    else:
        found = pickle.loads(source) if kind == "object" else _find(source)
    signature = inspect.signature(found)
    makes_it = inspect.isclass(found) or "Callable" in str(signature.return_annotation)  # as TRL's get_* functions do
    if not makes_it and (made := _try_as_factory(found, arguments)) is not None:
        return made
    if not makes_it and not arguments:
        return found
    try:
        (signature.bind if makes_it else signature.bind_partial)(**arguments)
    except TypeError as error:
        raise RewardSetupError(f"its `settings` do not fit {signature}: {error}") from error
    reward = found(**arguments) if makes_it else partial(found, **arguments)
    if not callable(reward):
        raise RewardSetupError("the class has no __call__ method. Add one, which scores a sample")
    return reward


def _try_as_factory(found: Any, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """The reward that a function makes, if it is one that makes a reward without saying so in an annotation.

    Only a call can tell. It is tried if the settings are all that the function needs, and it asks for no completion.
    """
    inner = inspect.unwrap(found.func if isinstance(found, partial) else found)
    if not (inspect.isfunction(inner) or inspect.ismethod(inner)) or inspect.iscoroutinefunction(inner):
        return None
    signature = inspect.signature(found)
    try:
        signature.bind(**arguments)
    except TypeError:
        return None
    if (signature.parameters.keys() - arguments.keys()) & {"completion", "completion_ids", "finished", *MARKS}:
        return None
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    nested = (constant.co_name for constant in inner.__code__.co_consts if inspect.iscode(constant))
    defines_function = any(name.isidentifier() or name == "<lambda>" for name in nested)
    if takes_all and not defines_function:  # it finds the sample in **kwargs, and a call may cost money
        return None
    try:
        made = found(**arguments)
    except Exception:
        if defines_function and not takes_all:
            raise
        return None  # as a reward it may work, and if not, its failure is shown then
    return made if callable(made) else None


def _with_environment(value: Any) -> Any:
    """Fills in ${NAME}, so that a secret need not stand in a config."""

    def fill(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise RewardSetupError(f"its settings use ${{{match[1]}}}. Set that environment variable")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _with_environment(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_environment(item) for item in value]
    return VARIABLE.sub(fill, value) if isinstance(value, str) else value


def _find(function: str) -> Any:
    source, _, name = function.rpartition(":")
    module = _run_file(Path(source)) if source.endswith(".py") else _import(source)
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise RewardSetupError(f"{source} has no function {name!r}. It defines: {', '.join(own) or 'none'}")
    return found


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise RewardSetupError(f"no module named {name} is installed. For a file, write {name}.py:NAME") from error
        raise


def _put_on_path(folders: list[Path]) -> None:
    """Neighbours come before installed packages, as for a script, but never before the standard library."""
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    standard = [entry for entry in sys.path if entry.startswith(f"{library}/python") and "-packages" not in entry]
    sys.path[:] = dict.fromkeys([*standard, *map(str, folders), *sys.path])
    # A folder without __init__.py is a package only if no other has its name, and ours does.
    for folder in (folders[0] / "rewards", folders[0]):
        loose = folder.name == "rewards" and folder.is_dir() and not (folder / "__init__.py").exists()
        if loose and not (folders[0] / "rewards.py").exists():
            sys.modules.setdefault("rewards", ModuleType("rewards")).__path__ = [str(folder)]


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise RewardSetupError(f"the file {path} does not exist. Check the path in `function`")
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():  # so that relative imports work
        root, names = root.parent, [root.name, *names]
    _put_on_path([root, path.parent])
    if names and all(map(str.isidentifier, names)) and names[0] not in sys.modules:
        top = importlib.util.find_spec(names[0])
        if top and top.origin and Path(top.origin) in (root / f"{names[0]}.py", root / names[0] / "__init__.py"):
            return importlib.import_module(".".join(names))
    # Its own name is taken (math.py), or is no module's name.
    spec = importlib.util.spec_from_file_location("_reward_file", path)
    assert spec is not None  # as for any .py path
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
