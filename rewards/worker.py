"""The program of a reward process, which loads one reward and answers calls until it is killed.

Only built-in types cross the connection, as the name `rewards` may belong to the user's own module in here.

A process is replaced after each time-out or crash, so it must start fast. It never imports `rewards.settings`, which
brings pydantic, and the slow imports that few processes need are made where they are used.
"""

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
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from rewards.forms import FORM_BY_PARAMETER, SampleForm, form_of
from rewards.records import VARIABLE, Outcome, Progress, RewardInput, RewardSetupError

# A function that asks for one of these scores completions, and so is no factory.
_COMPLETION_PARAMETERS = {"completion", "completion_ids", "finished", *FORM_BY_PARAMETER}


def main(channel: int, driver_pipe: int) -> None:
    """Takes the file descriptors of the connection, and of a pipe that closes when the driver ends."""
    _start_watchdog(channel, driver_pipe)
    os.set_inheritable(channel, False)
    for stream in (sys.stdout, sys.stderr):  # whole lines, as a reward's processes all write to one place
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    with contextlib.suppress(EOFError, ConnectionError):  # the driver is gone
        _serve(Connection(channel))


def _serve(connection: Connection) -> None:
    request = connection.recv()
    sys.path[:] = request["path"]
    try:
        form = form_of(load_reward(request["kind"], request["source"], request["arguments"]), request["form"])
        signature = form.signature()
    except BaseException as error:
        is_explained = isinstance(error, RewardSetupError)
        _reply(connection, str(error) if is_explained else f"loading it failed:\n{_traceback(error)}")
        return
    _limit_memory(request["memory"])
    _reply(connection, vars(signature))
    while True:
        task, items, progress = connection.recv()
        if task == "readable":
            outcomes = [Outcome(float(form.function.readable(gold))) for gold in items]  # type: ignore[attr-defined]
        else:
            samples = [RewardInput(**item) for item in items]
            outcomes = _score(form, samples, Progress(**progress), request["timeout"])
        _reply(connection, [vars(outcome) for outcome in outcomes])


def _reply(connection: Connection, message: object) -> None:
    for stream in (sys.stdout, sys.stderr):  # once it has its answer, the driver may kill this process
        with contextlib.suppress(ValueError, AttributeError):  # the reward has closed or replaced it
            stream.flush()
    connection.send(message)


def _start_watchdog(channel: int, driver_pipe: int) -> None:
    """Ends this process, and all that it has started, when the driver is gone.

    The watchdog is a process and not a thread, as a reward that hangs in big-number arithmetic never lets a thread run.
    """
    if os.fork() == 0:
        os.close(channel)
        os.read(driver_pipe, 1)
        kill_process_tree(os.getpgrp())
    os.close(driver_pipe)


def kill_process_tree(leader: int) -> None:
    """Kills a reward process's group, and those of its descendants that have left the group."""
    import psutil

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


def _score(form: SampleForm, samples: list[RewardInput], progress: Progress, timeout: float) -> list[Outcome]:
    calls = [samples] if form.batched else [[sample] for sample in samples]
    results: list[Any] = []
    for call in calls:
        _seed(call[0].seed)
        try:  # outside the event loop, as a plain function may run a loop of its own
            results.append(form.call(call, progress))
        except BaseException as error:
            results.append(_failure(error))
    if any(map(inspect.isawaitable, results)):
        results = _event_loop().run_until_complete(_await_all(results, timeout))
    outcomes: list[Outcome] = []
    for call, result in zip(calls, results, strict=True):
        outcomes += [result] * len(call) if isinstance(result, Outcome) else form.read(result, len(call))
    return outcomes


@cache
def _event_loop() -> Any:
    """One loop serves all calls, as a reward may keep a client that is bound to it."""
    import asyncio

    return asyncio.new_event_loop()


async def _await_all(results: Sequence[Any], timeout: float) -> list[Any]:
    import asyncio

    async def wait_for(result: Any) -> Any:
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            return _failure(error, late=deadline.expired())

    return await asyncio.gather(*map(wait_for, results))


def _failure(error: BaseException, late: bool = False) -> Outcome:
    """Takes the place of the result of a call that raised, or that was cancelled for being `late`."""
    # torch reports a refused allocation as a RuntimeError.
    memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
    traceback.clear_frames(error.__traceback__)  # gives back what the reward was holding
    gave_up = isinstance(error, TimeoutError | subprocess.TimeoutExpired)  # at a deadline of the reward's own
    kind = "timeout" if late or gave_up else "memory" if memory else "exception"
    return Outcome(failure=kind, detail="" if late else _traceback(error))


def _traceback(error: BaseException) -> str:
    """The traceback, without the frames that only call the reward."""
    report = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(__file__)
    report.stack[:] = [
        frame for frame in report.stack if os.path.dirname(frame.filename) != ours and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()[-5000:]


def _seed(seed: int) -> None:
    """A reward that draws random numbers must give the same result whichever process runs it."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def load_reward(kind: str, source: Any, arguments: dict[str, Any]) -> Callable[..., Any]:
    """Returns the callable that scores, with `arguments` bound or given to its class or factory.

    `source` is a built-in's module:name, an entry point's group and name, a pickle, or a config's `function`.
    """
    arguments = _with_environment(arguments)
    if kind == "built-in":
        module, _, name = source.partition(":")
        return getattr(importlib.import_module(f"rewards.builtin.{module}"), name)(**arguments)
    # From here on the name `rewards` is free for the user's own file or package. Our modules are loaded already.
    for name in [name for name in sys.modules if name.partition(".")[0] == "rewards"]:
        del sys.modules[name]
    if kind == "entry point":
        from importlib.metadata import entry_points

        found = entry_points(group=source[0])[source[1]].load()
    else:
        found = pickle.loads(source) if kind == "object" else _find_function(source)
    signature = inspect.signature(found)
    is_factory = inspect.isclass(found) or "Callable" in str(signature.return_annotation)  # as TRL's get_* functions do
    if not is_factory and (made := _try_as_factory(found, arguments)) is not None:
        return made
    if not is_factory and not arguments:
        return found
    try:
        (signature.bind if is_factory else signature.bind_partial)(**arguments)
    except TypeError as error:
        raise RewardSetupError(f"its `settings` do not fit {signature}: {error}") from error
    reward = found(**arguments) if is_factory else partial(found, **arguments)
    if not callable(reward):
        raise RewardSetupError("the class has no __call__ method. Add one, which scores a sample")
    return reward


def _try_as_factory(found: Any, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """The reward that a function returns, if it is a factory that does not say so in an annotation.

    Only a call can tell. One is made if the settings are all that the function needs, and it asks for no completion.
    """
    inner = inspect.unwrap(found.func if isinstance(found, partial) else found)
    if not (inspect.isfunction(inner) or inspect.ismethod(inner)) or inspect.iscoroutinefunction(inner):
        return None
    signature = inspect.signature(found)
    try:
        signature.bind(**arguments)
    except TypeError:
        return None
    if (signature.parameters.keys() - arguments.keys()) & _COMPLETION_PARAMETERS:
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


def _find_function(function: str) -> Any:
    source, _, name = function.rpartition(":")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise RewardSetupError(f"{source} has no function {name!r}. It defines: {', '.join(own) or 'none'}")
    return found


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise RewardSetupError(f"no module named {name} is installed. For a file, write {name}.py:NAME") from error
        raise


def _put_on_path(folders: list[Path]) -> None:
    """A file's neighbours come before installed packages, as for a script, but never before the standard library."""
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    standard = [entry for entry in sys.path if entry.startswith(f"{library}/python") and "-packages" not in entry]
    sys.path[:] = dict.fromkeys([*standard, *map(str, folders), *sys.path])
    # Python prefers our `rewards` to a user's folder of that name without __init__.py, so that one is set up here.
    for folder in (folders[0] / "rewards", folders[0]):
        loose = folder.name == "rewards" and folder.is_dir() and not (folder / "__init__.py").exists()
        if loose and not (folders[0] / "rewards.py").exists():
            sys.modules.setdefault("rewards", ModuleType("rewards")).__path__ = [str(folder)]


def _import_file(path: Path) -> ModuleType:
    """Imports a user's file, under its own name where that is possible."""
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
