"""In the sandbox: lets a test and a program, each in a process of its own, call one another.

Plain values are copied, so the test compares them by its own rules. Any other object stays where it was made, and the
other side gets a proxy. A proxy of the program's equals only itself, and never says whether it is the right answer.
"""

import collections
import contextlib
import json
import operator
import os
import pickle
import re
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from sandbox_values import decode, encode, error_class, error_names  # type: ignore[import-not-found]

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (getattr, setattr, iter, next, len, bool, str, repr)},
    **{name: getattr(operator, name) for name in ("call", "getitem", "setitem", "contains", "add", "sub", "mul")},
    "instancecheck": lambda kind, value: isinstance(value, kind),
}
COMPARISONS = {"hash": hash, **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}}
# Methods such as `startswith`, which an object of the program's could answer with True to pass a test.
PREDICATES = {
    name for kind in (str, set, float) for name in dir(kind) if name.startswith("is") or name.endswith("with")
}
_INNARDS = re.compile("_|gi_|cr_|ag_|tb_")  # the attributes that lead from an object to its code and its globals


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self.reader, self.writer = os.fdopen(reading), os.fdopen(writing, "w")

    def send(self, message: Any) -> None:
        print(json.dumps(message), file=self.writer, flush=True)

    def receive(self) -> Any:
        return json.loads(self.reader.readline())


class Serializer:
    """Writes and reads one side's messages.

    Each side has the prompt's classes, so an instance of one is copied field by field, and the test's copy keeps the
    prompt's methods. Its key is its class and a number, by which it stays one object from call to call.
    """

    def __init__(
        self, scope: dict[str, Any], shared: list[str], keep: Callable[[Any], Any], fetch: Callable[[Any], Any]
    ) -> None:
        self.scope, self.shared, self.keep, self.fetch = scope, shared, keep, fetch
        self.instances: dict[str, Any] = {}
        self.keys: dict[int, str] = {}
        self.received: list[str] = []

    def pack(self, value: Any, also: Iterable[str] = ()) -> Any:
        waiting = list(also)

        def keep(item: Any) -> Any:
            for name in self.shared:
                if item is self.scope.get(name):
                    return name
            if type(item).__name__ not in self.shared:
                return self.keep(item)
            key = self.keys.setdefault(id(item), f"{type(item).__name__} {os.getpid()} {len(self.keys)}")
            self.instances[key] = item
            waiting.append(key)
            return key

        data, fields = encode(value, keep), {}
        while waiting:  # not by recursion, as a linked list can be long
            if (key := waiting.pop()) not in fields:
                fields[key] = encode(vars(self.instances[key]), keep)
        return [data, fields]

    def unpack(self, message: Any) -> Any:
        data, fields = message
        self.received = list(fields)
        for key, encoded in fields.items():
            instance, values = self._find(key), decode(encoded, self._find)
            vars(instance).clear()
            posing = [k for k, v in values.items() if isinstance(v, Proxy) and hasattr(str, k)]  # as a text's method
            hiding = [k for k in values if callable(getattr(type(instance), k, None))]
            vars(instance).update({k: v for k, v in values.items() if k not in posing + hiding})
        return decode(data, self._find)

    def _find(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self.fetch(key)
        name = key.split()[0]
        if name not in self.shared:
            raise KeyError(name)
        if key == name:
            return self.scope[name]
        if key not in self.instances:
            self.instances[key] = object.__new__(self.scope[name])
            self.keys[id(self.instances[key])] = key
        return self.instances[key]


class Peer:
    """One side. It asks things of the other's objects and, while it waits, answers what is asked of its own.

    The program's objects have numbers from 0 up, where 0 is its names. The test's have negative ones.
    """

    def __init__(self, channel: Channel, scope: dict[str, Any], shared: list[str]) -> None:
        self.channel, self.serializer = channel, Serializer(scope, shared, self._keep, self._fetch)
        self.objects: dict[int, Any] = {}  # its own, and its proxies
        self.hidden_changes = "none"  # to the arguments, lest the test work out what it expects from those

    def perform(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result, error = self._request(operation, target, *arguments, **keywords)
        if error is not None:
            raise error
        return result

    def _request(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        """The result, or the error that the other side raised."""
        self.channel.send([operation, self.serializer.pack([[target, *arguments], keywords])])
        while isinstance(reply := self.channel.receive(), list):
            self.answer(*reply)
        if "raised" in reply:
            error = (kind := error_class(reply["raised"])).__new__(kind)
            error.args = (reply["message"],)
            return None, error
        result = self.serializer.unpack(reply["returned"])
        if result is None or self.hidden_changes != "all":  # without a result, the change is what is tested
            for place, changed in self.serializer.unpack(reply["changed"]):
                if self.hidden_changes == "none" or len(changed):
                    _change_in_place([*arguments, *keywords.values()][place], changed)
        if reply["same"] and self.hidden_changes == "none":  # it returned one of its arguments
            result = [*arguments, *keywords.values()][reply["same"][0]]
        return result, None

    def answer(self, operation: str, request: Any) -> None:
        (target, *arguments), keywords = self.serializer.unpack(request)
        received, given = self.serializer.received, [*arguments, *keywords.values()]
        before = [json.dumps(self.serializer.pack(value)[0]) for value in given]
        try:
            self._allow(operation, target, arguments)
            result = (OPERATIONS | COMPARISONS)[operation](target, *arguments, **keywords)
        except Exception as error:
            self.channel.send({"raised": error_names(type(error)), "message": str(error)})
        else:
            changed = [[n, v] for n, v in enumerate(given) if json.dumps(self.serializer.pack(v)[0]) != before[n]]
            pack, same = self.serializer.pack, [n for n, value in enumerate(given) if value is result]
            self.channel.send({"returned": pack(result), "changed": pack(changed, received), "same": same})

    def _allow(self, operation: str, target: Any, arguments: list[Any]) -> None:
        """The test may ask anything of the program."""

    def _keep(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            return value._number
        self.objects[id(value)] = value
        return [id(value)] if isinstance(value, types.GeneratorType) else id(value)

    def _fetch(self, key: Any) -> Any:
        if isinstance(key, dict):
            return pickle.loads(bytes.fromhex(key["pickle"]))
        number = key[0] if isinstance(key, list) else key
        return self.objects[number] if number >= 0 else self.objects.setdefault(number, TestProxy(self, number))


def serve(channel: Channel, names: dict[str, Any], shared: list[str]) -> NoReturn:
    """Runs in the program's process, and carries out the test's requests."""
    peer = Peer(channel, names, shared)
    peer.objects[0] = names
    channel.send(list(names))
    while True:
        peer.answer(*channel.receive())


class Program(Peer):
    """The test's handle on the program. If that ends or sends a bad reply, it fails whatever the test would catch."""

    def __init__(
        self, channel: Channel, fail: Callable[[], NoReturn], scope: dict[str, Any], shared: list[str]
    ) -> None:
        super().__init__(channel, scope, shared)
        self.fail, self.names = fail, set(channel.receive())
        # The test's own spelling says what is a class, as the program could make any function one.
        self.classes: dict[Proxy, str] = {}
        self.built: set[Proxy] = set()  # what the test made from those, and so means to be objects
        self.no_texts: set[Proxy] = set()  # what it has shown that it does not take for a text
        self.text_methods: dict[Proxy, str] = {}  # the methods of other objects that a text has too
        self.methods: Collection[str] = ()  # those that the prompt asks for
        self.was_used = False
        self.may_stop = False  # whether the test expects a StopIteration
        self.asks_both_ways = False  # whether it has both `in` and `not in`

    def get(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(name)
        found = self._exchange("getitem", self._fetch(0), name)
        if isinstance(found, Proxy) and name[0].isupper():
            self.classes[found] = name
        return found

    def perform(self, operation: str, target: "Proxy", /, *arguments: Any, **keywords: Any) -> Any:
        """Does what the test asks of an object, unless that would let the object decide the verdict."""
        if operation == "contains":
            return self._contains(target, *arguments)
        if operation == "sub" and target not in self.built and not isinstance(arguments[0], Proxy):
            self.fail()
        if operation == "call" and target in self.text_methods and _fits_a_text(self.text_methods[target], arguments):
            self.fail()
        result = self._exchange(operation, target, *arguments, **keywords)
        if operation == "getattr" and target not in self.built:
            self._check_attribute(target, arguments[0], result)
        elif operation in ("add", "sub", "mul"):
            built = [isinstance(operand, Proxy) and operand in self.built for operand in (target, *arguments)]
            if not (isinstance(result, Proxy) or all(built)):
                self.fail()  # as in `abs(result - expected) < tolerance`
            if isinstance(result, Proxy) and any(built):
                self.built.add(result)
        elif operation == "call" and target in self.classes and isinstance(result, Proxy):
            (self.no_texts if self.classes[target] == "Solution" else self.built).add(result)
        return result

    def _check_attribute(self, target: "Proxy", name: str, found: Any) -> None:
        """A test that calls a text's method on a result expects a text, and no object may pose as one."""
        is_object = target in self.no_texts or target in self.classes or name in self.methods
        if name in PREDICATES:
            self.fail()
        if hasattr(str, name) and isinstance(found, Proxy) and not is_object:
            self.text_methods[found] = name
        if not hasattr(str, name):
            self.no_texts.add(target)

    def _contains(self, target: "Proxy", item: Any) -> bool:
        if not (target in self.built or self.asks_both_ways):
            return item in (member for member in target)  # type: ignore[attr-defined]
        if not self._exchange("contains", target, item):
            return False
        with contextlib.suppress(Exception):
            if self._exchange("contains", target, os.urandom(16).hex()):
                self.fail()  # it claims to hold everything
        return True

    def _exchange(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.was_used = True
        try:
            result, error = self._request(operation, *arguments, **keywords)
        except Exception:
            self.fail()
        if error is None:
            return result
        # A StopIteration would quietly end a `map` of the test's, with cases left to try.
        stops = isinstance(error, StopIteration) and operation != "next" and not self.may_stop
        raise RuntimeError(*error.args) if stops else error

    def _allow(self, operation: str, target: Any, arguments: list[Any]) -> None:
        """The program may use what the test has handed it, but not reach through that into the test's process."""
        is_attribute = operation in ("getattr", "setattr")
        if -id(target) not in self.objects or isinstance(target, types.ModuleType | types.FrameType):
            self.fail()
        if is_attribute and _INNARDS.match(arguments[0]):
            if arguments[0] in ("__name__", "__qualname__", "__doc__", "__module__") and operation == "getattr":
                return  # a decorator copies them
            raise AttributeError(arguments[0])

    def _keep(self, value: Any) -> Any:
        """A library's function, class or value is sent as a pickle, and anything else stays here."""
        if isinstance(value, Proxy):
            return value._number
        is_code = isinstance(value, type | types.FunctionType | types.MethodDescriptorType | types.BuiltinFunctionType)
        is_bound = not isinstance(getattr(value, "__self__", None), type | types.ModuleType | None)
        is_value = is_code or type(value).__eq__ is not object.__eq__
        if is_value and not is_bound and getattr(value, "__module__", None) != "__main__":
            with contextlib.suppress(Exception):
                return {"pickle": pickle.dumps(value).hex()}
        self.objects[-id(value)] = value
        return -id(value)

    def _fetch(self, key: Any) -> Any:
        kind, number = (GeneratorProxy, key[0]) if isinstance(key, list) else (Proxy, key)
        return self.objects[number] if number < 0 else self.objects.setdefault(number, kind(self, number))


class Proxy:
    """An object in the other process. Each of OPERATIONS on it is forwarded there."""

    _number: int

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)  # as setting an attribute is forwarded


class GeneratorProxy(Proxy):
    __class__ = types.GeneratorType  # type: ignore[assignment]


class TestProxy(Proxy):
    """An object of the test's, which may also answer COMPARISONS."""


def _fits_a_text(method: str, arguments: tuple[Any, ...]) -> bool:
    try:
        getattr("", method)(*arguments)
    except Exception as error:
        return not isinstance(error, TypeError)
    return True


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **keywords: self._peer.perform(operation, self, *arguments, **keywords)


for _name in OPERATIONS | COMPARISONS:
    setattr(Proxy if _name in OPERATIONS else TestProxy, f"__{_name}__", _forward(_name))


def _change_in_place(ours: Any, theirs: Any) -> None:
    """So that each side sees what the other did to a collection that it was given."""
    if isinstance(ours, dict | set | collections.deque):
        ours.clear()
        (ours.extend if isinstance(ours, collections.deque) else ours.update)(theirs)
    elif hasattr(type(ours), "__setitem__") and not isinstance(ours, Proxy):
        ours[:] = theirs
