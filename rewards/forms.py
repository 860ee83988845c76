"""MERGED: Reading what a reward returned.

The ways to call a reward: our own, TRL's, verl's two and OpenRLHF's.
"""

import inspect
import json
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

from rewards.records import FIELDS, Outcome, Progress, RewardInput, Signature, find_column


class Sample:
    """Our own form: one sample, with parameters asked for by name."""

    name, batched = "sample", False
    # The form's own parameters, and the fields of an attempt that each cannot be made without.
    made_from: dict[str, tuple[str, ...]] = {name: (name,) for name in FIELDS}  # noqa: RUF012

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        bound = function.keywords if isinstance(function, partial) else {}
        parameters = inspect.signature(function).parameters.values()
        self.bound = set(bound)  # a setting is never replaced by a column of its name
        self.named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound]
        self.takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def signature(self) -> Signature:
        def sources(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(source for name in names for source in self.made_from.get(name, (name,)))

        gold = getattr(self.function, "gold", "answer") if hasattr(self.function, "readable") else None
        needs = sources([p.name for p in self.named if p.default is p.empty] + [gold] * bool(gold))  # type: ignore[list-item]
        wants = needs + sources([p.name for p in self.named])
        inner = self.function.func if isinstance(self.function, partial) else self.function
        is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        advice = str(getattr(self.function, "gold_advice", ""))
        return Signature(self.name, needs, wants, self.takes_all, self.batched or is_async, gold, advice, self.batched)

    def call(self, attempts: Sequence[RewardInput], progress: Progress) -> Any:
        (attempt,) = attempts
        own = {name: getattr(attempt, name) for name in FIELDS}
        # The rendered prompt is given only by name, and a data column of that name comes first.
        if all(p.name != "rendered_prompt" for p in self.named) or find_column("rendered_prompt", attempt.columns):
            del own["rendered_prompt"]
        return self.call_with(attempt.columns, own)

    def read(self, result: Any, count: int) -> list[Outcome]:
        return [read_result(result)]

    def call_with(self, columns: Any, own: dict[str, Any]) -> Any:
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


class Trl(Sample):
    """A list for each parameter and each column, and a list back."""

    name, batched = "trl", True
    made_from = {  # noqa: RUF012
        "prompts": ("prompt",),
        "completions": ("completion",),
        "completion_ids": ("completion_ids",),
        **dict.fromkeys(["trainer_state", "log_metric", "log_extra"], ()),
    }

    def call(self, attempts: Sequence[RewardInput], progress: Progress) -> Any:
        self.logged: dict[str, Any] = {}
        names = dict.fromkeys(name for attempt in attempts for name in attempt.columns)
        columns = {name: [a.columns.get(name) for a in attempts] for name in names}
        columns = {name.lower(): cells for name, cells in columns.items()} | columns  # for kwargs["solution"]
        for taken in ("prompt", *FIELDS[:2]):
            columns.pop(taken, None)
        if "answer" not in columns and any(a.answer is not None for a in attempts):
            columns["answer"] = [a.answer for a in attempts]
        if any(p.name == "finished" for p in self.named):
            columns["finished"] = [a.finished for a in attempts]
        own = {
            "prompts": [a.prompt for a in attempts],
            "completions": [
                [{"role": "assistant", "content": a.plain_completion}]
                if isinstance(a.prompt, list)
                else a.plain_completion
                for a in attempts
            ],
            "completion_ids": [list(a.completion_ids) for a in attempts],
            "trainer_state": SimpleNamespace(global_step=progress.steps_done, max_steps=progress.steps),
            "log_metric": lambda name, value: self.logged.update({name: value}),
            "log_extra": lambda column, values: self.logged.update({column: values}),
        }
        return self.call_with(columns, own)

    def read(self, result: Any, count: int) -> list[Outcome]:
        return read_results(result, count, self.logged)


class Verl(Sample):
    name = "verl"
    made_from = {"data_source": (), "solution_str": ("completion",), "ground_truth": ("answer",), "extra_info": ()}  # noqa: RUF012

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
        return replace(found, needs=needs, wants_all=True, gold=None)

    def call(self, attempts: Sequence[RewardInput], progress: Progress) -> Any:
        (attempt,) = attempts
        return self.call_with(*self.arguments(attempt))

    def arguments(self, attempt: RewardInput) -> tuple[dict[str, Any], dict[str, Any]]:
        """The columns that the function cannot do without, and verl's own four."""
        source, extra = (attempt.columns.get(name) for name in ("data_source", "extra_info"))
        own = (
            "default" if source is None else source,
            attempt.plain_completion,
            attempt.answer,
            dict(attempt.columns) if extra is None else extra,
        )
        # verl passes no columns, so one that is called `score` or `method` must not replace a default.
        required = (find_column(p.name, attempt.columns) for p in self.named if p.default is p.empty)
        return {name: attempt.columns[name] for name in required if name}, dict(zip(self.made_from, own, strict=True))


class VerlBatch(Verl):
    """That of verl's batch reward manager: the same names in the plural, a list for each, and a list back."""

    batched = True
    made_from = {f"{name}s": fields for name, fields in Verl.made_from.items()}  # noqa: RUF012

    def call(self, attempts: Sequence[RewardInput], progress: Progress) -> Any:
        def as_lists(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
            return {name: [row.get(name) for row in rows] for name in rows[0]}

        columns, own = zip(*map(self.arguments, attempts), strict=True)
        return self.call_with(as_lists(columns), as_lists(own))

    def read(self, result: Any, count: int) -> list[Outcome]:
        return read_results(result, count, {})


class OpenRlhf(Sample):
    """Three lists, by position. They hold one sample each, as they do in OpenRLHF."""

    name = "openrlhf"

    def signature(self) -> Signature:
        return Signature(self.name, ("prompt",), ("transcript", "answer"), False, super().signature().together, None)

    def call(self, attempts: Sequence[RewardInput], progress: Progress) -> Any:
        (attempt,) = attempts
        lists = [[attempt.transcript], [attempt.rendered_prompt], [attempt.answer]]
        return self.function(*lists[: 2 if len(self.named) == 2 else 3])

    def read(self, result: Any, count: int) -> list[Outcome]:
        logs: dict[str, Any] = {}
        if isinstance(result, dict) and "rewards" in result:
            result, logs = result["rewards"], result.get("extra_logs") or {}
        return read_results([result] if _as_list(result) is None else result, count, logs)


FORMS = {"sample": Sample, "trl": Trl, "verl": Verl, "verl_batch": VerlBatch, "openrlhf": OpenRlhf}
# The parameter by which each other trainer's form is known.
MARKS = {"completions": "trl", "solution_str": "verl", "solution_strs": "verl_batch", "queries": "openrlhf"}


def adapt(function: Callable[..., Any], form: str) -> Sample:
    names = inspect.signature(function).parameters
    if form == "verl" and "solution_strs" in names:
        form = "verl_batch"
    if form == "auto":
        # Beside `completion`, "queries" is only a column.
        form = next((kind for mark, kind in MARKS.items() if mark in names and "completion" not in names), "sample")
        if form == "sample" and {"prompts", "completion_ids"} <= names.keys():
            form = "trl"
    return FORMS[form](function)


LARGEST = 1e18  # squares of rewards must stay finite in float32
MAX_TEXTS = 16  # of one reward for one sample
MAX_NAME_LENGTH = 100
MAX_TEXT_LENGTH = 10_000  # more than is kept, so that secrets are removed before the final cut


def _as_list(value: Any) -> list[Any] | None:
    """The items of a list, a tuple, an array or a tensor."""
    if isinstance(value, list | tuple):
        return list(value)
    return value.tolist() if getattr(value, "ndim", 0) > 0 else None


def _number(value: Any) -> float | None:
    if not hasattr(value, "__float__") or isinstance(value, str | bytes) or getattr(value, "ndim", 0) > 0:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):  # a complex number, a symbol, a vast integer
        return None
    return number if math.isfinite(number) and abs(number) <= LARGEST else None


def _text(value: Any) -> str | None:
    """A text, or as JSON a list or a mapping that holds one."""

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


def _wrong(result: Any, expected: str) -> Outcome:
    return Outcome(failure="value", detail=f"It returned {reprlib.repr(result)}, and must return {expected}.")


def read_result(result: Any, logged: Mapping[str, Any] | None = None) -> Outcome:
    """A number, None, or a mapping with one of those as `score`. Its other numbers and its texts are kept too."""
    value, others = result, dict(logged or {})
    if isinstance(result, Mapping) and (key := next((k for k in ("score", "reward") if k in result), None)):
        value, others = result[key], others | {name: item for name, item in result.items() if name != key}
    if value is not None and _number(value) is None:
        return _wrong(result, 'a finite number, None, or {"score": number, ...}')
    extras = {str(name): number for name, item in others.items() if (number := _number(item)) is not None}
    texts = ((str(name)[:MAX_NAME_LENGTH], text) for name, item in others.items() if (text := _text(item)))
    return Outcome(_number(value), extras, texts=dict(islice(texts, MAX_TEXTS)))


def read_results(results: Any, count: int, logged: Mapping[str, Any]) -> list[Outcome]:
    """A batch's results. A logged value is one for the batch, or a list with one for each sample."""
    items = _as_list(results)
    if items is None or len(items) != count:
        return [_wrong(results, f"a list of {count}, with one result for each completion")] * count
    lists = {name: values for name, value in logged.items() if len(values := _as_list(value) or []) == count}
    return [
        read_result(item, {**logged, **{name: values[i] for name, values in lists.items()}})
        for i, item in enumerate(items)
    ]
