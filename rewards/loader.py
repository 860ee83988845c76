"""In a reward process: from where a reward is said to be, to something that can be called."""

import importlib
import importlib.util
import inspect
import os
import pickle
import re
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from rewards.forms import MARKS
from rewards.records import RewardSetupError
from rewards.secret_fields import VARIABLE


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
