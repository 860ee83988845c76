"""Reads worked examples: chats, prompts with completions, or the samples that passed in `grpo eval --out`."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo.config.data import DataSettings, Source
from grpo.config.supervised import SupervisedSettings
from grpo.data.call_style import as_message
from grpo.data.chat_forms import from_alpaca, from_sharegpt, is_alpaca, tidied
from grpo.data.columns import (
    FieldPath,
    Messages,
    fields_named,
    is_prompt,
    keep_rows,
    read_content,
    value_at,
    without_nulls,
)
from grpo.data.layout import find_layout
from grpo.data.overlap import RESULT_COLUMNS, asks_held_out
from grpo.data.pictures import PLACE
from grpo.data.problems import OPENING_MARKS, Problem, read_problem, whole_prompt
from grpo.data.sources import read_source
from grpo.data.tables import Table
from grpo.data.template import fill_template, template_columns
from grpo.errors import InputError, logger
from rewards.records import find_column
from rewards.user_code import UserCode

KEY = "supervised.data"
CHAT_COLUMNS = ("messages", "conversations", "conversation")
COMPLETION_COLUMNS = ("completion", "response", "output")
OPENING_COLUMN = "opening_messages"  # as in a saved episode
_PROMPT_SETTINGS = ("prompt_template", "system_prompt", "examples", "chat_template_kwargs")


@dataclass(frozen=True, eq=False)
class Worked:
    """A problem, whose content ends where the policy first writes, and all that follows."""

    problem: Problem
    rest: Messages  # from the first turn to the last. There are none if the completion is blank.
    is_sampled: bool = False  # whether a model wrote it, so that it needs no tidying
    finished: bool = True  # a sample that was cut off has no stop token
    opening: Messages | None = None  # an episode's, with the templates applied and what its environment added


def read_worked(settings: SupervisedSettings, data: DataSettings, code: UserCode) -> Iterator[list[Worked]]:
    """Yields each table's examples."""
    for given in settings.data:
        source = _like_the_prompts(given, data)
        tables = [keep_rows(table, source.keep or {}) for table in read_source(source, data, False, KEY)]
        if not any(table.rows for table in tables):
            raise InputError(f"{KEY}: no row of {source.path} meets {source.keep}. Change its `keep`.")
        for table in (table for table in tables if table.rows):
            names = {key: _column_name(table, data, key) for key in ("prompt_field", "answer_field", "image_field")}
            own = source.model_copy(update={key: name for key, name in names.items() if getattr(source, key) is None})
            if all(name in table.columns for name in RESULT_COLUMNS) and not settings.completion_field:
                yield _passing_samples(table, own, code)
            else:
                yield _given_turns(table, own, code, settings.completion_field, given)


def evaluated(examples: Sequence[Worked], held_out: Sequence[Sequence[Problem]], by: str) -> list[Worked]:
    """Those examples that answer a held-out prompt, in any of their turns."""
    tests = [asks_held_out(problems, by) for problems in held_out]
    return [example for example in examples if any(test(each) for test in tests for each in _questions(example))]


def _questions(example: Worked) -> Iterator[Problem]:
    """The prompt, each message of the user by itself, and the chat up to that message."""
    yield (problem := example.problem)
    opening = problem.content if isinstance(problem.content, list) else [{"role": "user", "content": problem.content}]
    chat = [*opening, *([] if example.is_sampled else example.rest)]
    for place in (place for place, message in enumerate(chat) if message["role"] == "user" and len(chat) > 2):
        yield replace(problem, content=[chat[place]])
        yield replace(problem, content=chat[: place + 1])


def _like_the_prompts(source: Source, data: DataSettings) -> Source:
    """The model must read an example's prompt as it will in RL, so the source gets the settings of those prompts."""
    others = data.sources(False) or data.sources(True)
    found: dict[str, Any] = {"split": source.split or data.train_split, "encoding": source.encoding or data.encoding}
    found["fetch_images"] = data.fetch_images if source.fetch_images is None else source.fetch_images
    for name in (name for name in _PROMPT_SETTINGS if getattr(source, name) in (None, {})):
        values = [getattr(other, name) for other in others]
        found[name] = values[0] if values and values.count(values[0]) == len(values) else getattr(data, name)
        if any(value != found[name] for value in values):
            logger.warning(
                f"the sources of data.train differ in {name}, so {source.title} takes that of `data`. To choose "
                f"another, set it in {KEY}."
            )
    if others and all(other.environment == others[0].environment for other in others):
        found["environment"] = others[0].environment
    if source.image_field is None and ({each.image_field for each in others} or {data.image_field}) == {False}:
        found["image_field"] = False
    found.setdefault("chat_template_kwargs", data.chat_template_kwargs | source.chat_template_kwargs)
    return source.model_copy(update=found)


def _column_name(table: Table, data: DataSettings, key: str) -> str | None:
    """The name that the prompts' data has for that column, if this table has it too."""
    names = (getattr(each, key) for each in (*data.sources(False), *data.sources(True), data))
    return next((name for name in names if name and fields_named(table, name)), None)


def _given_turns(table: Table, source: Source, code: UserCode, named: str | None, given: Source) -> list[Worked]:
    """`given` is the source as the config has it."""
    _refuse_rated(table, source)
    chats = [name for name in CHAT_COLUMNS if fields_named(table, name)]
    if chats and not (named or given.prompt_field):
        table, source = from_sharegpt(table, chats[0]), source.model_copy(update={"prompt_field": chats[0]})
    elif is_alpaca(table, given):
        table, source = from_alpaca(table, source), source.model_copy(update={"prompt_field": "instruction"})
    layout = find_layout(table, source, code, is_scored=False)
    names = [named] if named else COMPLETION_COLUMNS
    fields = [field for name in names for field in fields_named(table, name)]
    examples = []
    for row in table.rows:
        problem = read_problem(layout, row)
        whole: Any = whole_prompt(layout, problem.cells, problem.origin)[0] if layout.prompt_field else None
        is_chat = isinstance(whole, list) and not named
        is_whole = is_chat and source.prompt_field in chats and whole[-1]["role"] == "assistant"
        if size := _opening_size(problem, whole):
            opening, rest = whole[:size], whole[size:]
        elif fields and not (is_whole or (is_chat and value_at(row[1], fields[0]) is None and _first_turn(whole))):
            opening, rest = whole or problem.content, _completion(problem, fields[0])
        elif is_chat:
            if not (first := _first_turn(whole)):
                raise InputError(
                    f"{problem.origin}: the chat has no turn of the assistant after one of the user, so there is "
                    "nothing to learn from it. Add the reply, or remove the row."
                )
            opening, rest = whole[:first], whole[first:]
        else:
            raise InputError(
                f"{table.name} has no column {names[0]!r}, with what the model should write. Set "
                f"supervised.completion_field to one of: {', '.join(sorted(table.columns))}."
            )
        problem = replace(problem, content=without_template(opening, source))
        rest = tidied(without_nulls(rest) if layout.is_arrow else rest, problem.origin)
        seen = without_nulls(opening) if size and layout.is_arrow else opening
        examples.append(Worked(problem, rest, opening=seen if size else None))
    return examples


def _opening_size(problem: Problem, chat: Any) -> int | None:
    """A row that gives it says that its chat is all that the model reads."""
    if (size := value_at(problem.cells, [OPENING_COLUMN])) in (None, ""):
        return None
    turns = [place for place, m in enumerate(chat if isinstance(chat, list) else []) if m["role"] == "assistant"]
    if (text := str(size).removesuffix(".0")) == "0" or text not in map(str, turns):
        raise InputError(
            f"{problem.origin}: {OPENING_COLUMN} is {reprlib.repr(size)}. It must be the number of the row's "
            "`messages` that come before the model's first turn."
        )
    return int(text)


def _refuse_rated(table: Table, source: Source) -> None:
    """In files for KTO, a label of false marks a completion as bad. In others it may be the right answer."""
    for field in fields_named(table, "label"):
        labels = {str(value_at(cells, field)).casefold() for _, cells in table.rows}
        if "false" in labels and labels <= {"true", "false"} and not find_column("label", source.keep or {}):
            raise InputError(
                f"{table.name} has rows whose `label` is false, which may mark bad completions. Set "
                f"{KEY}.0.keep.label to true to leave them out, or to [true,false] to train on all."
            )


def without_template(content: Any, source: Source) -> Any:
    """A logged chat has the prompt template around its question already, and must not get it twice."""
    template = source.prompt_template or ""
    if isinstance(content, str) and (marks := OPENING_MARKS.match(content)):
        source = source.model_copy(update={"prompt_template": PLACE.sub("", template)})
        return marks[0] + without_template(content[marks.end() :], source)
    if isinstance(content, list):
        last = max((place for place, message in enumerate(content) if message["role"] == "user"), default=None)
        return [
            message | {"content": without_template(message["content"], source)} if place == last else message
            for place, message in enumerate(content)
        ]
    if len(names := template_columns(template)) != 1 or not names <= {"prompt", source.prompt_field}:
        return content
    before, _, after = (part.strip() for part in fill_template(template, dict.fromkeys(names, "\0")).partition("\0"))
    has_it = (before or after) and content.strip().startswith(before) and content.strip().endswith(after)
    return content.strip().removeprefix(before).removesuffix(after).strip() if has_it else content


def _first_turn(chat: Messages) -> int | None:
    """A greeting that precedes the user's first message belongs to the prompt."""
    roles = [message["role"] for message in chat]
    return next((place for place, role in enumerate(roles) if role == "assistant" and "user" in roles[:place]), None)


def _completion(problem: Problem, field: FieldPath) -> Messages:
    content = read_content(value_at(problem.cells, field))
    if isinstance(content, list) and is_prompt(content) and content[0]["role"] == "assistant":
        return content
    if isinstance(content, list | dict):
        raise InputError(
            f"{problem.origin}: {'.'.join(field)} is {reprlib.repr(content)}. It must be a text, or a list of "
            "messages that begins with the assistant's."
        )
    return [as_message("" if content is None else str(content), [])]


def _passing_samples(table: Table, source: Source, code: UserCode) -> list[Worked]:
    layout, examples = find_layout(table, source, code, is_scored=False), []
    for row in table.rows:
        problem = read_problem(layout, row)
        try:
            examples += [_sample(problem, sample) for sample in _passing(problem)]
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{problem.origin}: `samples` is not as `grpo eval --out` writes it ({error!r}). Evaluate again."
            ) from error
    if not examples:
        raise InputError(
            f"No sample in {table.name} passed, so there is nothing to learn from it. Evaluate with more "
            "eval.samples, on easier prompts, or with a stronger model."
        )
    return examples


def _passing(problem: Problem) -> list[dict[str, Any]]:
    """Where the samples do not say whether they passed, their rewards must account for the row's pass rate."""
    samples, rate = problem.cells["samples"], problem.cells.get("pass_rate") or 0
    if all("passed" in sample for sample in samples):
        return [sample for sample in samples if sample["passed"]]
    passing = [sample for sample in samples if rate == 1 or (rate and (sample["reward"] or 0) >= 1)]
    if len(passing) != round(rate * len(samples)) or (rate < 1 and any(len(s.get("rewards", ())) > 1 for s in samples)):
        raise InputError(f"{problem.origin} does not say which of its samples passed. Run `grpo eval --out` again.")
    return passing


def _sample(problem: Problem, sample: dict[str, Any]) -> Worked:
    if sample.get("calls"):
        raise InputError(f"{problem.origin} holds an agent's episodes, which cannot be trained on as worked examples.")
    finished = sample.get("finish_reason") not in ("length", "max_context")
    if not (messages := sample.get("messages")):
        return Worked(problem, [as_message(sample["completion"], [])], True, finished)
    opening, rest = messages[: sample["opening_messages"]], messages[sample["opening_messages"] :]
    while rest and rest[-1]["role"] != "assistant":
        rest.pop()
    return Worked(problem, rest, True, finished, opening)
