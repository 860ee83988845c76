"""`grpo score`: tries a config's rewards on saved completions, which may be a run's own samples."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from huggingface_hub import try_to_load_from_cache

from grpo.config.data import Source
from grpo.config.schema import Config
from grpo.config.sections import ModelSettings
from grpo.data.columns import expected_columns, is_prompt, value_at
from grpo.data.layout import TableLayout, find_layout
from grpo.data.loading import read_prompt_sets, show_tools
from grpo.data.problems import Problem, read_problem
from grpo.data.prompts import Prompt, PromptEncoder
from grpo.data.tables import Row, Table, read_file
from grpo.data.template import template_columns
from grpo.errors import InputError, logger, public_errors
from grpo.rollout.reward_inputs import reward_inputs
from grpo.runs.logs import PICTURES
from grpo.runs.secrets import Secrets, find_secrets, start_user_code
from grpo.runs.terminal import say
from rewards.reasoning import Markers, described_markers
from rewards.records import FIELDS, Progress, RewardInput, Score, find_column, written_out
from rewards.scorer import Scorer
from rewards.user_code import UserCode

ProblemReader = Callable[[Row], Problem]  # gives the prompt and the answer of a row, or raises InputError

# A file with all of these columns is taken for a run's samples.
SAMPLE_COLUMNS = {"source", "row", "prompt", "answer", "completion", "weights_version"}
UNFINISHED = ("false", "0", "length", "max_turns", "max_context", "failed")  # as `finished` or `finish_reason`
MAX_LOGGED_ERRORS = 10  # on stderr. Each row's result holds its own error.


@dataclass
class SavedRow:
    """A row of the file, as the sample that rewards are given, or with the reason why it cannot be scored."""

    number: int
    origin: str
    sample: RewardInput | None = None
    error: str | None = None


def run_score(config: Config, path: Path) -> list[dict[str, Any]]:
    """One result for each row of the file. Neighbouring rows with the same prompt and answer form a group."""
    if not config.rewards:
        cannot = "replay an environment" if config.environments else "ask a teacher" if config.teacher else "do without"
        raise InputError(f"The config has no `rewards` to try, and grpo score cannot {cannot}.")
    with public_errors(), start_user_code(config, keep_going=True) as code:
        scorer = code.scorer
        if config.environments:
            left_out = ", ".join(["its own reward", *_needing_environment(scorer)])
            logger.warning(f"grpo score cannot replay an environment, so the scores leave out {left_out}.")
        rows = _read_rows(config, path, code)
        _mark_unreadable_golds(rows, scorer)
        samples = [row.sample for row in rows if row.sample and not row.error]
        groups = [list(run) for _, run in groupby(samples, lambda sample: (sample.prompt, sample.answer))]
        scores = (score for group in scorer.score(groups, Progress(0, config.train.steps)) for score in group)
        secrets = find_secrets(config)
        results = [_result(row, None if row.error else next(scores), secrets) for row in rows]
    failed = [(row, result["error"]) for row, result in zip(rows, results, strict=True) if "error" in result]
    for row, error in failed[:MAX_LOGGED_ERRORS]:
        logger.warning(f"{row.origin}: {error}")
    totals = [result["reward"] for result in results if result["reward"] is not None]
    mean = f", mean reward {fmean(totals):.4g}" if totals else ""
    say(f"{len(rows):,} rows: {len(totals):,} scored{mean}, {len(failed):,} with an error")
    return results


def _needing_environment(scorer: Scorer) -> list[str]:
    """The rewards that cannot be called without an environment's object."""
    reading = (label for label in scorer.settings if "environment" in scorer.costly_fields([label]))
    return [label for label in reading if {"environment", "environments"} & {*scorer.signatures()[label].needs}]


def _mark_unreadable_golds(rows: list[SavedRow], scorer: Scorer) -> None:
    by_rewards: dict[tuple[str, ...], list[tuple[SavedRow, RewardInput]]] = {}
    for row in rows:
        if row.sample:
            by_rewards.setdefault(row.sample.rewards, []).append((row, row.sample))
    for labels, pairs in by_rewards.items():
        unreadable = scorer.unreadable(labels, [(s.answer, s.columns, s.prompt) for _, s in pairs])
        for place, name in unreadable.items():
            pairs[place][0].error = f"its gold ({name}) is missing or unreadable"
        if unreadable and (advice := scorer.gold_advice(labels)):
            logger.warning(f"{len(unreadable):,} of {len(pairs):,} golds cannot be read. {advice}")


def _result(row: SavedRow, score: Score | None, secrets: Secrets) -> dict[str, Any]:
    if score is None:
        return {"row": row.number, "reward": None, "rewards": {}, "error": row.error}
    errors = "; ".join(f"{label} {failure}" for label, failure in score.failures.items())
    result = {"row": row.number, "reward": score.total, "rewards": score.parts | score.extras}
    return result | secrets.reward_texts(score) | ({"error": secrets.scrub(errors)} if errors else {})


def _read_rows(config: Config, path: Path, code: UserCode) -> list[SavedRow]:
    sources = config.data.sources(False)
    shared = config.data.model_copy(update={"train": [Source(path=str(path))]}).sources(False)
    source = (sources if len(sources) == 1 else shared)[0]
    table = read_file(path, source, ["completion", *expected_columns(source)])
    if not (column := find_column("completion", table.columns)):
        raise InputError(f"{path} has no column 'completion'. It has: {', '.join(table.columns)}.")
    if set(table.columns) >= SAMPLE_COLUMNS:
        read = _run_reader(config, table, code)
    elif len(sources) > 1 and any(each.rewards or each.environment for each in sources):
        read = _mix_reader(table, sources, code)
    else:
        read = _file_reader(table, source, code)
    builder = _InputBuilder(config, code.scorer)
    empty = "" if table.delimiter else None
    rows = []
    for number, cells in table.rows:
        rows.append(row := SavedRow(number, f"{path}, {table.unit} {number}"))
        try:
            problem = read((number, cells))
            text = _completion_text(empty if cells.get(column) is None else cells[column])
            if isinstance(cells.get(column), list) and not isinstance(problem.content, list):  # so it was a chat
                problem = replace(problem, content=[{"role": "user", "content": problem.content or ""}])
            sample = builder.reward_input(problem, text, cells)
            row.sample = replace(sample, origin=row.origin, seed=number, **_conversation(cells))
        except InputError as error:
            row.error = str(error).removeprefix(f"{row.origin}: ")
    return rows


def _conversation(cells: dict[str, Any]) -> dict[str, Any]:
    """The fields that a reward's input has for a saved episode. Without `opening_messages`, `messages` is data."""
    messages, opening = cells.get("messages"), cells.get("opening_messages")
    if opening is None:
        return {}
    if not (isinstance(messages, list) and is_prompt(messages) and type(opening) is int):
        raise InputError("an episode needs `messages`, as a list, and `opening_messages`, as a whole number")
    return {"messages": messages, "opening_length": opening, "plain_completion": written_out(messages[opening:])}


def _file_reader(table: Table, source: Source, code: UserCode) -> ProblemReader:
    """The file may use the config's names for the prompt and the answer, or the usual ones."""
    for key in ("prompt_field", "answer_field"):
        if (name := getattr(source, key)) and not find_column(name.partition(".")[0], table.columns):
            source = source.model_copy(update={key: None, "prompt_template": None})
    shown = template_columns(source.prompt_template or "{prompt}")
    is_made = "prompt" in table.columns and "prompt" not in shown and not source.prompt_field  # by the template
    if is_made or not all(find_column(name, ["prompt", *table.columns]) for name in shown):
        source = source.model_copy(update={"prompt_template": None})
    signatures = code.scorer.signatures(source.rewards).values()
    needed = any("prompt" in signature.needs for signature in signatures)
    if source.image_field and not find_column(source.image_field, table.columns):
        source = source.model_copy(update={"image_field": None})
    layout = find_layout(table, source, code, needs_prompt=needed)
    used = any(signature.wants_all or {"prompt", "images"} & {*signature.wants} for signature in signatures)
    without = replace(layout, prompt_field=None)

    def read(row: Row) -> Problem:
        has_prompt = str(value_at(row[1], layout.prompt_field) or "").strip()
        return read_problem(layout if needed or (used and has_prompt) else without, row)

    return read


def _mix_reader(table: Table, sources: list[Source], code: UserCode) -> ProblemReader:
    """Each row must say which source's rewards are to score it."""
    by_label = {source.title: source for source in sources}
    choose = f"to say whose rewards apply: {', '.join(by_label)}"
    if not (column := find_column("source", table.columns)):
        raise InputError(f"{table.name} needs a column `source`, {choose}.")
    named = {str(cells.get(column)) for _, cells in table.rows}
    readers = {label: _file_reader(table, source, code) for label, source in by_label.items() if label in named}

    def read(row: Row) -> Problem:
        if reader := readers.get(str(row[1].get(column))):
            return reader(row)
        raise InputError(f"its `source` is none of the config's, {choose}")

    return read


def _run_reader(config: Config, table: Table, code: UserCode) -> ProblemReader:
    """A sample holds its prompt and answer. Its other columns are looked up in the config's data, if need be."""
    mixed = any(s.rewards or s.environment for held_out in (False, True) for s in config.data.sources(held_out))
    signatures = code.scorer.signatures().values()
    has_images = PICTURES in table.columns and any("images" in s.wants for s in signatures)
    needs_data = has_images or any(
        s.wants_all or set(s.wants) - set(FIELDS) or "rendered_prompt" in s.needs for s in signatures
    )
    if not mixed and not needs_data:
        return _file_reader(table, Source(path=table.name, prompt_field="prompt", answer_field="answer"), code)
    train, held_out = read_prompt_sets(config.data, code, training=True)
    known = {(s.source.title, p.number, repr(p.content)): p for s in train + held_out for p in s.problems}

    def read(row: Row) -> Problem:
        if problem := known.get((str(row[1].get("source")), row[1].get("row", 0), repr(row[1].get("prompt")))):
            return problem
        raise InputError("the config's data no longer has this sample's row, whose columns a reward needs")

    return read


def _completion_text(completion: Any) -> str:
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):  # TRL's messages
        completion = completion[-1].get("content")
    if not isinstance(completion, str | int | float) or completion != completion:
        raise InputError("it has no completion")
    return str(completion).encode(errors="replace").decode()


def _reasoning_markers(model: ModelSettings) -> Markers | None:
    """Those of a tokenizer that is on this machine, read without loading it."""
    file = Path(model.name, name := "tokenizer_config.json")
    with contextlib.suppress(OSError, ValueError):
        file = file if file.is_file() else Path(str(try_to_load_from_cache(model.name, name, revision=model.revision)))
        return described_markers(json.loads(file.read_bytes()).get("response_template"))
    return None


class _InputBuilder:
    """Makes a reward's input from a row. The tokenizer is slow to load, so it is used only if a reward needs it."""

    def __init__(self, config: Config, scorer: Scorer) -> None:
        self.encoder: PromptEncoder | None = None
        self.stop: tuple[int, ...] = ()
        self.left_out, self.layouts = _needing_environment(scorer), set[TableLayout]()
        self.markers = _reasoning_markers(config.model)
        signatures = scorer.signatures().values()
        takes_all = any(s.wants_all and s.form != "verl" for s in signatures)
        if takes_all or any({"completion_ids", "transcript"} & set(s.wants) for s in signatures):
            from grpo.preflight.model_files import ModelFiles

            model = ModelFiles(config.model)
            self.encoder = PromptEncoder(config.data, model.tokenizer)
            self.stop = model.stop_token_ids(config.rollout.stop_tokens)

    def reward_input(self, problem: Problem, text: str, cells: dict[str, Any]) -> RewardInput:
        stated = str(cells.get("finished", cells.get("finish_reason"))).casefold()
        finished = stated not in UNFINISHED
        labels = tuple(label for label in problem.layout.rewards if label not in self.left_out)
        bare = RewardInput(
            text, (), finished, problem.content, problem.answer, problem.columns, text, "", text, "", labels
        )
        bare = replace(bare, reasoning_markers=self.markers, images=problem.shown)
        if self.encoder is None:
            return bare
        if problem.layout not in self.layouts:
            self.layouts.add(problem.layout)
            show_tools(problem.layout, self.encoder)
        tokenizer, ids = self.encoder.tokenizer, cells.get("completion_ids")
        prompt = next(self.encoder.encode([problem])) if problem.content else Prompt(problem, ())
        if isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids):
            (saved,) = reward_inputs(prompt, [(ids, finished)], tokenizer, self.stop, 0)
            return replace(saved, completion=text, rewards=labels)
        ids = (*tokenizer.encode(text, add_special_tokens=False, verbose=False), *(self.stop[:1] if finished else ()))
        full = reward_inputs(prompt, [(ids, finished)], tokenizer, self.stop, 0)[0]
        return replace(
            bare, completion_ids=ids, rendered_prompt=full.rendered_prompt, transcript=full.rendered_prompt + text
        )
