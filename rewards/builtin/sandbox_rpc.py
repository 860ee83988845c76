"""In the sandbox: lets a test call a program that lives in another process.

Plain values are copied, so the test compares them by its own rules. Any other object stays with the program, and
equals nothing but itself. It is never left to say whether it is the right answer.
"""

import builtins
import collections
import contextlib
import json
import operator
import os
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
SENT_AS_TEXT: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (getattr, setattr, iter, next, len, bool, str, repr)},
    **{name: getattr(operator, name) for name in ("call", "getitem", "setitem", "contains", "add", "sub", "mul")},
}
# Methods such as `startswith`, which an object of the program's could answer with True to pass a test.
PREDICATES = {
    name for kind in (str, set, float) for name in dir(kind) if name.startswith("is") or name.endswith("with")
}


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self.reader, self.writer = os.fdopen(reading), os.fdopen(writing, "w")

    def send(self, message: Any) -> None:
        print(json.dumps(message), file=self.writer, flush=True)

    def receive(self) -> Any:
        return json.loads(self.reader.readline())


def encode(value: Any, keep: Callable[[Any], Any]) -> Any:
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # decimal digits are limited in number
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[encode(key, keep), encode(item, keep)] for key, item in value.items()]]
    for name, kind in (COLLECTIONS | SENT_AS_TEXT).items():
        if isinstance(value, kind):
            return [name, str(value) if name in SENT_AS_TEXT else [encode(item, keep) for item in value]]
    return ["object", keep(value)]


def decode(data: Any, fetch: Callable[[Any], Any]) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind == "dict":
        return {decode(key, fetch): decode(item, fetch) for key, item in content}
    if kind in COLLECTIONS:
        return COLLECTIONS[kind](decode(item, fetch) for item in content)
    return {"int": lambda text: int(text, 16), "bytes": bytes.fromhex, "object": fetch, **SENT_AS_TEXT}[kind](content)


class Serializer:
    """Writes and reads one side's messages.

    Each side has the prompt's classes, so an instance of one is copied field by field, and the test's copy keeps the
    prompt's methods. Its key is its class and a number, by which it stays one object from call to call.
    """

    def __init__(
        self, scope: dict[str, Any], shared: list[str], keep: Callable[[Any], int], fetch: Callable[[int], Any]
    ) -> None:
        self.scope, self.shared, self.keep, self.fetch = scope, shared, keep, fetch
        self.instances: dict[str, Any] = {}
        self.keys: dict[int, str] = {}
        self.received: list[str] = []

    def pack(self, value: Any, also: Iterable[str] = ()) -> Any:
        waiting = list(also)

        def keep(item: Any) -> int | str:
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
            vars(instance).update({k: v for k, v in values.items() if not callable(getattr(type(instance), k, None))})
        return decode(data, self._find)

    def _find(self, key: int | str) -> Any:
        if isinstance(key, int):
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


def serve(channel: Channel, names: dict[str, Any], shared: list[str]) -> NoReturn:
    """Runs in the program's process, and carries out the test's requests."""
    objects: dict[int, Any] = {0: names}

    def keep(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    serializer = Serializer(names, shared, keep, objects.__getitem__)
    channel.send(list(names))
    while True:
        operation, request = channel.receive()
        arguments, keywords = serializer.unpack(request)
        try:
            result = OPERATIONS[operation](*arguments, **keywords)
        except Exception as error:
            channel.send({"raised": [kind.__name__ for kind in type(error).__mro__], "message": str(error)})
        else:
            channel.send({"returned": serializer.pack([result, arguments[1:]], serializer.received)})


class Program:
    """The test's handle on the program. If that ends or sends a bad reply, it fails whatever the test would catch."""

    def __init__(
        self, channel: Channel, fail: Callable[[], NoReturn], scope: dict[str, Any], shared: list[str]
    ) -> None:
        self.channel, self.fail = channel, fail
        self.names = set(channel.receive())
        self.serializer = Serializer(scope, shared, _number, self._fetch)
        self.objects: dict[int, Proxy] = {}
        # The test's own spelling says what is a class, as the program could make any function one.
        self.classes: set[Proxy] = set()
        self.built: set[Proxy] = set()  # what the test made from those, and so means to be objects
        self.was_used = False
        self.may_stop = False  # whether the test expects a StopIteration
        self.asks_both_ways = False  # whether it has both `in` and `not in`

    def get(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(name)
        found = self._exchange("getitem", self._fetch(0), name)
        if isinstance(found, Proxy) and name[0].isupper() and name != "Solution":
            self.classes.add(found)
        return found

    def perform(self, operation: str, target: "Proxy", /, *arguments: Any, **keywords: Any) -> Any:
        """Does what the test asks of an object, unless that would let the object decide the verdict."""
        if operation == "contains":
            return self._contains(target, *arguments)
        if operation == "getattr" and arguments[0] in PREDICATES and target not in self.built:
            self.fail()
        if operation == "sub" and target not in self.built and not isinstance(arguments[0], Proxy):
            self.fail()
        result = self._exchange(operation, target, *arguments, **keywords)
        if operation in ("add", "sub", "mul"):
            built = [isinstance(operand, Proxy) and operand in self.built for operand in (target, *arguments)]
            if not (isinstance(result, Proxy) or all(built)):
                self.fail()  # as in `abs(result - expected) < tolerance`
            if isinstance(result, Proxy) and any(built):
                self.built.add(result)
        elif operation == "call" and target in self.classes and isinstance(result, Proxy):
            self.built.add(result)
        return result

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
            self.channel.send([operation, self.serializer.pack([arguments, keywords])])
            reply = self.channel.receive()
            if "raised" in reply:
                kinds = (getattr(builtins, name, None) for name in reply["raised"])
                kind = next(kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Exception))
                if kind is StopIteration and operation != "next" and not self.may_stop:
                    kind = RuntimeError  # or it would quietly end a `map` of the test's, with cases left to try
                error = kind.__new__(kind)
                error.args = (reply["message"],)
            else:
                result, changed = self.serializer.unpack(reply["returned"])
                for ours, theirs in zip(arguments[1:], changed, strict=True):
                    _change_in_place(ours, theirs)
                return result
        except Exception:
            self.fail()
        raise error

    def _fetch(self, number: int) -> "Proxy":
        return self.objects.setdefault(number, Proxy(self, number))


class Proxy:
    """An object in the program's process. Each of OPERATIONS on it is forwarded there."""

    _number: int

    def __init__(self, program: Program, number: int) -> None:
        vars(self).update(_program=program, _number=number)  # as setting an attribute is forwarded


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **keywords: self._program.perform(operation, self, *arguments, **keywords)


for _name in OPERATIONS:
    setattr(Proxy, f"__{_name}__", _forward(_name))


def _number(value: Any) -> int:
    if not isinstance(value, Proxy):
        raise TypeError("a test can pass only plain values and the prompt's or the program's objects")
    return value._number


def _change_in_place(ours: Any, theirs: Any) -> None:
    """So that a test sees what a function did to the list, dict or set that it was given."""
    if isinstance(ours, list) and ours != theirs:
        ours[:] = theirs
    elif isinstance(ours, dict | set) and ours != theirs:
        ours.clear()
        ours.update(theirs)
