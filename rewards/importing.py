"""Imports users' code by the name that a config gives it, in a process where the name `rewards` can be theirs."""

import importlib
import importlib.util
import os
import pickle
import re
import sys
import sysconfig
import zlib
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rewards.records import VARIABLE, RewardSetupError


def release_package_name() -> None:
    """Frees the name `rewards` for the user's own file or package. None of our modules can be imported afterwards."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "rewards"]:
        del sys.modules[name]


def with_variables(value: Any) -> Any:
    """Fills in ${NAME}, so that a secret need not stand in a config."""

    def fill(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise RewardSetupError(f"its settings use ${{{match[1]}}}. Set that environment variable")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: with_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_variables(item) for item in value]
    return VARIABLE.sub(fill, value) if isinstance(value, str) else value


def find_function(function: str | bytes) -> Any:
    if isinstance(function, bytes):
        return pickle.loads(function)
    source, _, name = function.rpartition(":")
    module = import_file(Path(source)) if source.endswith(".py") else _import_module(source)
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


def put_on_path(folders: list[Path]) -> None:
    """A file's neighbours come before installed packages, as for a script, but never before the standard library."""
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    standard = [entry for entry in sys.path if entry.startswith(f"{library}/python") and "-packages" not in entry]
    sys.path[:] = dict.fromkeys([*standard, *map(str, folders), *sys.path])
    # Python prefers our `rewards` to a user's folder of that name without __init__.py, so that one is set up here.
    for folder in (folders[0] / "rewards", folders[0]):
        loose = folder.name == "rewards" and folder.is_dir() and not (folder / "__init__.py").exists()
        if loose and not (folders[0] / "rewards.py").exists():
            sys.modules.setdefault("rewards", ModuleType("rewards")).__path__ = [str(folder)]


@cache
def import_file(path: Path) -> ModuleType:
    """Imports a user's file, under its own name where that is possible."""
    if not path.is_file():
        raise RewardSetupError(f"the file {path} does not exist. Check its path in the config")
    for module in list(sys.modules.values()):  # another file of the user's may have imported it
        if type(module) is ModuleType and vars(module).get("__file__") == str(path):
            return module
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():  # so that relative imports work
        root, names = root.parent, [root.name, *names]
    put_on_path([root, path.parent])
    if names and all(map(str.isidentifier, names)) and names[0] not in sys.modules:
        top = importlib.util.find_spec(names[0])
        if top and top.origin and Path(top.origin) in (root / f"{names[0]}.py", root / names[0] / "__init__.py"):
            return importlib.import_module(".".join(names))
    # Its own name is taken (math.py), or is no module's name.
    spec = importlib.util.spec_from_file_location(f"_user_file_{zlib.crc32(bytes(path))}", path)
    assert spec is not None  # as for any .py path
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
