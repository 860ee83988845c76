"""The forms in which a reward can be called: our own, TRL's, verl's two and OpenRLHF's.

A form makes the function's arguments from samples, and reads what it returns into an outcome for each sample.
"""

import inspect
import json
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from types import SimpleNamespace
from typing import Any, ClassVar

from rewards.records import BY_NAME_ONLY, FIELDS, Outcome, Progress, RewardInput, Signature, find_column

MAX_MAGNITUDE = 1e18  # squares of rewards must stay finite in float32
MAX_TEXTS = 16  # of one reward for one sample
MAX_NAME_LENGTH = 100
MAX_TEXT_LENGTH = 10_000  # more than is kept, so that secrets are removed before the final cut


class SampleForm:
    """Our own form, and the base of the others. The function scores one sample, and asks for its fields by name."""

    name, batched = "sample", False
    # The form's own parameters, and the fields of `RewardInput` that each is made from.
    made_from: ClassVar[dict[str, tuple[str, ...]]] = {name: (name,) for name in FIELDS}

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        bound = function.keywords if isinstance(function, partial) else {}
        parameters = inspect.signature(function).parameters.values()
        self.bound = set(bound)  # a setting is never replaced by a column of its name
        self.named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound]
        self.takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.logged: dict[str, Any] = {}  # what the function logged in its latest call, which only TRL's form can do

    def signature(self) -> Signature:
        def sources(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(source for name in names for source in self.made_from.get(name, (name,)))

        gold = getattr(self.function, "gold", "answer") if hasattr(self.function, "readable") else None
        required = [p.name for p in self.named if p.default is p.empty]
        needs = sources([*required, gold] if gold else required)
        wants = needs + sources([p.name for p in self.named])
        inner = self.function.func if isinstance(self.function, partial) else self.function
        is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        advice = str(getattr(self.function, "gold_advice", ""))
        return Signature(self.name, needs, wants, self.takes_all, self.batched, is_async, gold, advice, self.costly())

    def costly(self) -> tuple[str, ...]:
        """Those of `COSTLY_FIELDS` that reach the function."""
        ids = ("completion_ids",) if self.takes_all or self.asks_for("completion_ids") else ()
        return (*ids, "environment") if self.asks_for("environment") and not self.batched else ids

    def asks_for(self, name: str) -> bool:
        return any(parameter.name == name for parameter in self.named)

    def call(self, samples: Sequence[RewardInput], progress: Progress) -> Any:
        (sample,) = samples
        own = {name: getattr(sample, name) for name in FIELDS if name not in BY_NAME_ONLY}
        for name in BY_NAME_ONLY:
            if self.asks_for(name) and not find_column(name, sample.columns):
                own[name] = getattr(sample, name)
        if sample.images:  # an episode's are more than a column of that name has
            own["images"] = sample.images
        if sample.messages is not None:
            own["messages"] = sample.messages
        elif any(p.name == "messages" and p.default is p.empty for p in self.named) and not find_column(
            "messages", sample.columns
        ):
            own["messages"] = _single_turn(sample)
        if sample.environment is not None:
            own["environment"] = sample.environment
        return self.call_with(sample.columns, own)

    def read(self, result: Any, count: int) -> list[Outcome]:
        return _read_results(result, count, self.logged) if self.batched else [_read_result(result)]

    def call_with(self, columns: Any, own: dict[str, Any]) -> Any:
        """Gives each parameter the form's `own` value of that name, or else the column's."""
        everything = {**columns, **own} if self.takes_all else {}
        keywords, positional = {name: value for name, value in everything.items() if name not in self.bound}, []
        for parameter in self.named:
            if parameter.name in own:
                keywords[parameter.name] = own[parameter.name]
            elif column := find_column(parameter.name, columns):
                keywords[parameter.name] = columns[column]
            if parameter.kind == parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(parameter.name, parameter.default))
        return self.function(*positional, **keywords)


class ChatForm(SampleForm):
    """For the judge. In an episode, `prompt` is the opening messages, and `completion` is all that followed them."""

    def signature(self) -> Signature:
        found = super().signature()
        return replace(found, wants=(*found.wants, "messages"))

    def call(self, samples: Sequence[RewardInput], progress: Progress) -> Any:
        (sample,) = samples
        own = {name: getattr(sample, name) for name in FIELDS if name != "images" or sample.images}
        own |= {} if find_column("images", sample.columns) else {"images": sample.images}
        if (messages := sample.messages) is not None:
            own |= {"prompt": messages[: sample.opening_length], "completion": messages[sample.opening_length :]}
        return self.call_with(sample.columns, own)


class TrlForm(SampleForm):
    """The function gets a list for each parameter and each column, and returns a list."""

    name, batched = "trl", True
    made_from: ClassVar = {
        "prompts": ("prompt",),
        "completions": ("completion",),
        "completion_ids": ("completion_ids",),
        **dict.fromkeys(["trainer_state", "log_metric", "log_extra"], ()),
    }

    def costly(self) -> tuple[str, ...]:
        environment = ("environment",) if self.takes_all or self.asks_for("environments") else ()
        return ("plain_completion", *super().costly(), *environment)

    def call(self, samples: Sequence[RewardInput], progress: Progress) -> Any:
        self.logged = {}
        names = dict.fromkeys(name for sample in samples for name in sample.columns)
        columns = {name: [s.columns.get(name) for s in samples] for name in names}
        columns = {name.lower(): cells for name, cells in columns.items()} | columns  # for kwargs["solution"]
        for taken in ("prompt", "completion", "completion_ids"):
            columns.pop(taken, None)
        if "answer" not in columns and any(s.answer is not None for s in samples):
            columns["answer"] = [s.answer for s in samples]
        if self.asks_for("images") and (any(s.images for s in samples) or "images" not in columns):
            columns["images"] = [s.images for s in samples]
        if self.asks_for("finished"):
            columns["finished"] = [s.finished for s in samples]
        if any(s.environment is not None for s in samples):
            columns["environments"] = [s.environment for s in samples]
        own = {
            "prompts": [s.prompt if s.messages is None else s.messages[: s.opening_length] for s in samples],
            "completions": [self.completion(s) for s in samples],
            "completion_ids": [list(s.completion_ids) for s in samples],
            "trainer_state": SimpleNamespace(global_step=progress.steps_done, max_steps=progress.steps),
            "log_metric": lambda name, value: self.logged.update({name: value}),
            "log_extra": lambda column, values: self.logged.update({column: values}),
        }
        return self.call_with(columns, own)

    @staticmethod
    def completion(sample: RewardInput) -> str | list[dict[str, Any]]:
        if sample.messages is not None:
            turns = sample.messages[sample.opening_length :]
            return [_with_returned_list(turn) for turn in turns]
        text = sample.plain_completion
        return [{"role": "assistant", "content": text}] if isinstance(sample.prompt, list) else text


class VerlForm(SampleForm):
    """The function scores one sample, and gets verl's four parameters."""

    name = "verl"
    made_from: ClassVar = {
        "data_source": (),
        "solution_str": ("completion",),
        "ground_truth": ("answer",),
        "extra_info": (),
    }

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        if self.named and not {p.name for p in self.named} & set(self.made_from):  # then they go by position
            self.named = [
                inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
                for name, _ in zip(self.made_from, self.named, strict=False)
            ]

    def signature(self) -> Signature:
        # Each of verl's fields has a default, so a function that ignores `ground_truth` runs on data without one.
        found = super().signature()
        needs = tuple(name for name in found.needs if name != "answer")
        return replace(found, needs=needs, wants_all=True, gold=None, costly=("plain_completion",))

    def call(self, samples: Sequence[RewardInput], progress: Progress) -> Any:
        (sample,) = samples
        return self.call_with(*self.arguments(sample))

    def arguments(self, sample: RewardInput) -> tuple[dict[str, Any], dict[str, Any]]:
        """The columns that the function cannot do without, and verl's own four."""
        source, extra = (sample.columns.get(name) for name in ("data_source", "extra_info"))
        extra = sample.columns if extra is None else extra
        if isinstance(extra, Mapping):  # verl counts the prompt, the model's turns, and the rounds of replies
            roles = [message["role"] == "assistant" for message in (sample.messages or [])[sample.opening_length :]]
            extra = {**extra, "num_turns": 1 + max(len(list(groupby(roles))), 1)}
        own = ("default" if source is None else source, sample.plain_completion, sample.answer, extra)
        # verl passes no columns, so one that is called `score` or `method` must not replace a default.
        required = (find_column(p.name, sample.columns) for p in self.named if p.default is p.empty)
        columns = {name: sample.columns[name] for name in required if name}
        if self.asks_for("images") and (sample.images or "images" not in sample.columns):
            columns["images"] = sample.images
        return columns, dict(zip(self.made_from, own, strict=True))


class VerlBatchForm(VerlForm):
    """As in verl's batch reward manager, the four names are in the plural and hold lists, and a list comes back."""

    batched = True
    made_from: ClassVar = {f"{name}s": fields for name, fields in VerlForm.made_from.items()}

    def call(self, samples: Sequence[RewardInput], progress: Progress) -> Any:
        def as_lists(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
            return {name: [row.get(name) for row in rows] for name in rows[0]}

        columns, own = zip(*map(self.arguments, samples), strict=True)
        return self.call_with(as_lists(columns), as_lists(own))


class OpenRlhfForm(SampleForm):
    """The function gets three lists by position. They hold one sample each, as they do in OpenRLHF."""

    name = "openrlhf"

    def signature(self) -> Signature:
        is_async = super().signature().is_async
        return Signature(
            self.name, ("prompt",), ("transcript", "answer"), False, is_async=is_async, costly=("transcript",)
        )

    def call(self, samples: Sequence[RewardInput], progress: Progress) -> Any:
        (sample,) = samples
        lists = [[sample.transcript], [sample.rendered_prompt], [sample.answer]]
        return self.function(*lists[: 2 if len(self.named) == 2 else 3])

    def read(self, result: Any, count: int) -> list[Outcome]:
        logs: dict[str, Any] = {}
        if isinstance(result, dict) and "rewards" in result:
            result, logs = result["rewards"], result.get("extra_logs") or {}
        return _read_results([result] if _as_list(result) is None else result, count, logs)


FORMS = {
    "sample": SampleForm,
    "chat": ChatForm,
    "trl": TrlForm,
    "verl": VerlForm,
    "verl_batch": VerlBatchForm,
    "openrlhf": OpenRlhfForm,
}
# The parameter by which each other trainer's form is known.
FORM_BY_PARAMETER = {"completions": "trl", "solution_str": "verl", "solution_strs": "verl_batch", "queries": "openrlhf"}


def form_of(function: Callable[..., Any], form: str) -> SampleForm:
    """Wraps the function in the named form. For "auto", the names of its parameters decide."""
    names = inspect.signature(function).parameters
    if form == "verl" and "solution_strs" in names:
        form = "verl_batch"
    if form == "auto":
        # Beside `completion`, "queries" is only a column.
        is_ours = "completion" in names or "without_reasoning" in names
        recognised = [kind for name, kind in FORM_BY_PARAMETER.items() if name in names and not is_ours]
        fallback = "trl" if {"prompts", "completion_ids"} <= names.keys() else "sample"
        form = recognised[0] if recognised else fallback
    return FORMS[form](function)


def _with_returned_list(message: dict[str, Any]) -> dict[str, Any]:
    """In TRL, a list that a tool returns is its message's content."""
    others = {key: value for key, value in message.items() if key != "returned"}
    return others | {"content": message["returned"]} if "returned" in message else message


def _single_turn(sample: RewardInput) -> list[dict[str, Any]]:
    """The conversation of a sample that was played in no environment."""
    prompt = sample.prompt if isinstance(sample.prompt, list) else [{"role": "user", "content": sample.prompt or ""}]
    return [*prompt, {"role": "assistant", "content": sample.completion}]


def _read_result(result: Any, logged: Mapping[str, Any] | None = None) -> Outcome:
    """Reads a number, None, or a mapping with one of those as `score`, whose other numbers and texts are kept."""
    value, others = result, dict(logged or {})
    if isinstance(result, Mapping) and (key := next((k for k in ("score", "reward") if k in result), None)):
        value, others = result[key], others | {name: item for name, item in result.items() if name != key}
    if value is not None and as_number(value) is None:
        return _invalid(result, 'a finite number, None, or {"score": number, ...}')
    extras = {str(name): number for name, item in others.items() if (number := as_number(item)) is not None}
    texts = ((str(name)[:MAX_NAME_LENGTH], text) for name, item in others.items() if (text := _text(item)))
    return Outcome(as_number(value), extras, texts=dict(islice(texts, MAX_TEXTS)))


def _read_results(results: Any, count: int, logged: Mapping[str, Any]) -> list[Outcome]:
    """Reads a batch's results. A logged value is one for the whole batch, or a list with one for each sample."""
    items = _as_list(results)
    if items is None or len(items) != count:
        return [_invalid(results, f"a list of {count}, with one result for each completion")] * count
    lists = {name: values for name, value in logged.items() if len(values := _as_list(value) or []) == count}
    return [
        _read_result(item, {**logged, **{name: values[i] for name, values in lists.items()}})
        for i, item in enumerate(items)
    ]


def _as_list(value: Any) -> list[Any] | None:
    """The items of a list, a tuple, an array or a tensor."""
    if isinstance(value, list | tuple):
        return list(value)
    return value.tolist() if getattr(value, "ndim", 0) > 0 else None


def as_number(value: Any) -> float | None:
    if not hasattr(value, "__float__") or isinstance(value, str | bytes) or getattr(value, "ndim", 0) > 0:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):  # a complex number, a symbol, a vast integer
        return None
    return number if math.isfinite(number) and abs(number) <= MAX_MAGNITUDE else None


def _text(value: Any) -> str | None:
    """The value if it is a text, or its JSON if it is a list or a mapping that holds a text."""

    def has_text(item: Any) -> bool:
        inner = item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else ()
        return isinstance(item, str) or any(map(has_text, inner))

    try:
        if not has_text(value):
            return None
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    except (RecursionError, ValueError):  # it holds itself
        return None
    return text[:MAX_TEXT_LENGTH].encode(errors="replace").decode()


def _invalid(result: Any, expected: str) -> Outcome:
    return Outcome(failure="value", detail=f"It returned {reprlib.repr(result)}, and must return {expected}.")
