"""In the sandbox: lets a test call a program that lives in another process.

Plain values are copied, so the test compares them by its own rules. Any other object stays with the program, and
equals nothing but itself.
"""

import builtins
import collections
import json
import operator
import os
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
SPELT: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (getattr, setattr, iter, next, len, bool, str, repr)},
    **{name: getattr(operator, name) for name in ("call", "getitem", "setitem", "contains", "add", "sub", "mul")},
}


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self.reader, self.writer = os.fdopen(reading), os.fdopen(writing, "w")

    def send(self, message: Any) -> None:
        print(json.dumps(message), file=self.writer, flush=True)

    def receive(self) -> Any:
        return json.loads(self.reader.readline())


def encode(value: Any, keep: Callable[[Any], int]) -> Any:
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # decimal digits are limited in number
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[encode(key, keep), encode(item, keep)] for key, item in value.items()]]
    for name, kind in (COLLECTIONS | SPELT).items():
        if isinstance(value, kind):
            return [name, str(value) if name in SPELT else [encode(item, keep) for item in value]]
    return ["object", keep(value)]


def decode(data: Any, fetch: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind == "dict":
        return {decode(key, fetch): decode(item, fetch) for key, item in content}
    if kind in COLLECTIONS:
        return COLLECTIONS[kind](decode(item, fetch) for item in content)
    return {"int": lambda text: int(text, 16), "bytes": bytes.fromhex, "object": fetch, **SPELT}[kind](content)


def serve(channel: Channel, names: dict[str, Any]) -> NoReturn:
    """The program's side."""
    objects: dict[int, Any] = {0: names}

    def keep(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    channel.send(list(names))
    while True:
        operation, *request = channel.receive()
        arguments, keywords = (decode(part, objects.__getitem__) for part in request)
        try:
            result = OPERATIONS[operation](*arguments, **keywords)
        except Exception as error:
            channel.send({"raised": [kind.__name__ for kind in type(error).__mro__], "message": str(error)})
        else:
            channel.send({"result": encode(result, keep), "arguments": encode(arguments[1:], keep)})


class Program:
    """The test's side. A program that ends or talks nonsense has failed, whatever the test would catch."""

    def __init__(self, channel: Channel, fail: Callable[[], NoReturn]) -> None:
        self.channel, self.fail = channel, fail
        self.names = set(channel.receive())
        self.objects: dict[int, Remote] = {}
        self.was_used = False

    def get(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(name)
        return self.perform("getitem", self._fetch(0), name)

    def perform(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.was_used = True
        try:
            self.channel.send([operation, *(encode(part, _number) for part in (arguments, keywords))])
            reply = self.channel.receive()
            if "raised" in reply:
                kinds = (getattr(builtins, name, None) for name in reply["raised"])
                kind = next(kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Exception))
                error = kind.__new__(kind)
                error.args = (reply["message"],)
            else:
                for ours, theirs in zip(arguments[1:], decode(reply["arguments"], self._fetch), strict=True):
                    _change_in_place(ours, theirs)
                return decode(reply["result"], self._fetch)
        except Exception:
            self.fail()
        raise error

    def _fetch(self, number: int) -> "Remote":
        return self.objects.setdefault(number, Remote(self, number))


class Remote:
    _number: int

    def __init__(self, program: Program, number: int) -> None:
        vars(self).update(_program=program, _number=number)  # as setting an attribute is forwarded


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **keywords: self._program.perform(operation, self, *arguments, **keywords)


for _name in OPERATIONS:
    setattr(Remote, f"__{_name}__", _forward(_name))


def _number(value: Any) -> int:
    if not isinstance(value, Remote):
        raise TypeError("a test can pass only plain values and the program's own objects")
    return value._number


def _change_in_place(ours: Any, theirs: Any) -> None:
    """So that a test sees what a function did to the list, dict or set that it was given."""
    if isinstance(ours, list) and ours != theirs:
        ours[:] = theirs
    elif isinstance(ours, dict | set) and ours != theirs:
        ours.clear()
        ours.update(theirs)
