"""A user's function in place of a part of the objective: naming it, loading it, and sending it to the learner."""

import contextlib
import hashlib
import inspect
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle
from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from grpo.errors import PluginError
from rewards.code_names import OBJECT_MARK, SOURCE, check_source, object_name, saved_name
from rewards.importing import find_function, import_file
from rewards.records import RewardSetupError

_OUR_PACKAGES = ("grpo", "rewards", "rollout_workers")
_changing_modules = threading.RLock()  # an ablation's runs are threads


class Plugin:
    """The value of a setting such as `algorithm.advantage`. A file is imported only when its function is needed."""

    def __init__(self, key: str, source: str | Callable[..., Any]) -> None:
        self.key, self.source = key, source
        self.saved_name = source if isinstance(source, str) else saved_name(source, object_name(source))

    def __str__(self) -> str:
        return self.saved_name.removeprefix(f"{OBJECT_MARK}:").rpartition("/")[2]

    def __repr__(self) -> str:
        return repr(self.saved_name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plugin) and self.source == other.source

    def __hash__(self) -> int:
        return hash(self.saved_name)

    def error(self, problem: str) -> PluginError:
        return PluginError(f"{self.key} ({self}) {problem}")

    @property
    def file(self) -> Path | None:
        source = self.saved_name.rpartition(":")[0]
        return Path(source) if source.endswith(".py") else None

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash of the file as it was when the function was loaded."""
        return hashlib.sha256(self.file.read_bytes()).hexdigest() if self.file and self.file.is_file() else None

    @cached_property
    def function(self) -> Callable[..., Any]:
        if not isinstance(self.source, str):
            return self.source
        try:
            with _changing_modules, _leaving_no_imports(self.file):
                _ = self.fingerprint
                return find_function(self.source)
        except RewardSetupError as error:
            raise self.error(f"cannot be loaded: {error}.") from None
        except (Exception, SystemExit) as error:
            raise self.error(f"cannot be loaded: {describe_exception(error)}") from error

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self.function).parameters.values())
        except ValueError:
            raise self.error("does not tell its parameters' names. Wrap it in a function of your own.") from None

    def asks_for(self, name: str) -> bool:
        """Whether it has a parameter of that name. `**kwargs` does not count."""
        return any(parameter.name == name for parameter in self.parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        """The code itself travels, with what it uses of the files beside it, so other nodes need none of them."""
        function = self.function
        try:
            with _changing_modules, _pickling_by_value(function):
                return _received, (self.key, self.saved_name, cloudpickle.dumps(function))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            if isinstance(self.source, str):  # it uses a lock or a cache, say, so the learner imports the file itself
                return Plugin, (self.key, self.source)
            raise self.error(
                f"cannot be sent to the learner's processes: {error}. Put it in a file, and write file.py:name."
            ) from error

    def __deepcopy__(self, _: object) -> Self:
        return self


def or_plugin(key: str, names: Any) -> tuple[PlainValidator, PlainSerializer]:
    """Annotations for a setting that takes one of `names` or a plug-in. A union would give two errors for one."""
    built_in = TypeAdapter(names)

    def validate(value: Any) -> Any:
        if not isinstance(value, Plugin) and (names is None or str(value).startswith(OBJECT_MARK)):
            check_source(value)
        if inspect.isclass(value):
            raise ValueError(f"must be a function, and {value.__name__} is a class. Give an instance of it")
        if callable(value) or (isinstance(value, str) and SOURCE.fullmatch(value)):
            return Plugin(key, value)
        return value if isinstance(value, Plugin) else built_in.validate_python(value)

    return PlainValidator(validate), PlainSerializer(lambda v: v.saved_name if isinstance(v, Plugin) else v)


def describe_exception(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    ours = tuple(str(Path(__file__).parents[2] / package) + os.sep for package in _OUR_PACKAGES)
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith((*ours, "<")) and not _is_installed(each.filename)]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


def _received(key: str, name: str, pickled: bytes) -> Plugin:
    plugin = Plugin(key, pickle.loads(pickled))
    plugin.saved_name = name
    return plugin


@contextlib.contextmanager
def _leaving_no_imports(file: Path | None) -> Iterator[None]:
    """A reward has a process to itself, and a plug-in shares the driver's. So its folder must not go on hiding
    installed packages, and the next run must import its own files anew, which may have been edited or be namesakes.
    """
    path, known = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        added = [entry for entry in sys.path if entry not in path]
        folders = [*map(Path, added), *([file.parent] if file else [])]
        sys.path[:] = [*path, *filter(_is_installed, added)]  # a library may have added a folder of its own
        import_file.cache_clear()
        for name in set(sys.modules) - known:
            if _root(sys.modules.get(name)) in folders:
                del sys.modules[name]


@contextlib.contextmanager
def _pickling_by_value(function: Callable[..., Any]) -> Iterator[None]:
    """cloudpickle sends only the name of what the driver has imported, unless its module is registered."""
    root = _root(inspect.getmodule(getattr(function, "func", function)))
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [m for name, m in list(sys.modules.items()) if root and _root(m) == root and m.__name__ == name]
    modules = [module for module in modules if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _root(module: object) -> Path | None:
    """The folder from which a module of the user's was imported. It is None for ours and for installed ones."""
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    if not isinstance(module, ModuleType) or not file or _is_installed(file):
        return None
    folders, depth = Path(file).parents, module.__name__.count(".") + file.endswith("__init__.py")
    return None if module.__name__.partition(".")[0] in _OUR_PACKAGES or depth >= len(folders) else folders[depth]


def _is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith(os.path.dirname(os.__file__))
