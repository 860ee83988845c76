"""Reads a source into tables, be it files, a hub data set, rows passed from Python or a generated task."""

import contextlib
import difflib
import glob
import random
import re
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

from grpo.config.data import (
    ARITHMETIC,
    CHAINS,
    GYM_PREFIX,
    PYTHON_ROWS,
    TASKSET_PREFIX,
    ArithmeticSettings,
    ChainSettings,
    DataSettings,
    Source,
    file_suffix,
)
from grpo.config.text_files import explain_read_errors
from grpo.data.chains import chain_rows
from grpo.data.columns import expected_columns
from grpo.data.spool import Spool
from grpo.data.tables import MAX_DEPTH, Row, Table, make_table, read_data_set, read_file, too_deep
from grpo.errors import InputError, logger
from rewards.environments.pool import Environment

_HELD_OUT = re.compile(r"(?<![a-z])(h[eo]ld.?out|test|eval|val|valid|validation|dev)(?![a-z])", re.IGNORECASE)


def read_source(source: Source, data: DataSettings, held_out: bool, key: str | None = None) -> list[Table]:
    """`source` is one of `data.sources(held_out)`, unless it comes from another `key` of the config."""
    split_key = f"{key}.0.split" if key else f"data.{'eval' if held_out else 'train'}_split"
    key, path = key or ("data.eval" if held_out else "data.train"), Path(source.path)
    if source.path == PYTHON_ROWS:
        return [_read_python_rows(source, held_out, key)]
    if source.path == ARITHMETIC:
        # In a mix, the names in `data` are meant for the other sources, which must have them.
        is_mix = any(other.path != ARITHMETIC for other in (*data.train, *(data.eval or ())))
        names = (is_mix and data.prompt_field) or "prompt", (is_mix and data.answer_field) or "answer"
        rows = (dict(zip(names, pair, strict=True)) for pair in _arithmetic_problems(data.arithmetic, held_out))
        return [_generated_table(ARITHMETIC, rows, held_out)]
    if source.path == CHAINS:
        chains = chain_rows(ChainSettings.model_validate(source.settings), str(source.split))
        return [_generated_table(CHAINS, chains, held_out)]
    if source.path.startswith(GYM_PREFIX):
        return [_read_gym(source.path.removeprefix(GYM_PREFIX), source.settings, held_out)]
    if source.path.startswith(TASKSET_PREFIX):
        raise InputError(f"{key}: a taskset has no worked examples. Name a file, such as one of `grpo eval --out`.")
    spool = Spool(source)
    saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    if path.is_absolute() and not saved:
        files = _parquet_files(key, path, source) if path.is_dir() else _matching_files(key, path)
        if tables := [read_file(file, source, expected_columns(source), spool) for file in files]:
            return tables
    return [read_data_set(source.path, saved, source.subset, str(source.split), split_key, spool)]


def read_taskset(source: Source, environment: Environment, held_out: bool) -> Table:
    """A taskset is the user's code, so its environment's process lists the tasks."""
    return _generated_table(source.path, environment.tasks(dict(source.settings)), held_out)


def _parquet_files(key: str, folder: Path, source: Source) -> list[Path]:
    """The folder's Parquet files for the source's split. If there are none, as for a slice, `datasets` reads it."""
    import datasets

    files = sorted(file for file in folder.glob("**/[!.]*") if file_suffix(file.name))
    if not any(file.suffix == ".parquet" for file in files):  # it may hold held-out files as well
        raise InputError(f"{key}: {folder} is a folder of files. Name one, or a pattern such as {folder}/train*.jsonl.")
    with explain_read_errors(folder):
        splits = datasets.load_dataset_builder(str(folder), source.subset).config.data_files
    found = [Path(file) for file in splits.get(source.split, []) if file.endswith(".parquet")]
    for_eval = [file for file in found if _HELD_OUT.search(file.name) and "train" not in file.name]
    chosen = [file for file in found if key == "data.eval" or file not in for_eval] or found
    if chosen and (left := [str(file.relative_to(folder)) for file in files if file not in chosen]):
        logger.warning(
            f"{key} leaves out the files of {folder} that their names or its README do not put in the "
            f"split {source.split}: {', '.join(left)}. To choose the files, give a pattern such as *.parquet."
        )
    return chosen


def _matching_files(key: str, path: Path) -> list[Path]:
    """Expands a glob pattern. The part of the path that exists is taken literally, even if it has brackets."""
    if path.exists() or glob.escape(str(path)) == str(path):
        return [path]
    root = next(folder for folder in path.parents if folder.exists())
    found = sorted(glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
    if not (files := [root / name for name in found if (root / name).is_file()]):
        raise InputError(f"{key}: no file matches {path}. Check the pattern.")
    return files


def _read_python_rows(source: Source, held_out: bool, key: str) -> Table:
    argument = "eval_data" if held_out else "data"
    if source.rows is None:
        raise InputError(
            f"{key}: these rows came from Python, and are not saved. Pass them "
            f"again as {argument}=, or name a file here."
        )
    name = f"{argument}[{source.label!r}]" if source.label not in (None, "data") else argument
    schema = getattr(getattr(source.rows, "data", None), "schema", None)
    has_transform = hasattr(source.rows, "with_format") and source.rows.format["type"] == "custom"
    rows, spool = source.rows, Spool(source)
    if getattr(rows, "features", None) and not has_transform:
        rows = _undecoded(rows, spool)
    return make_table(name, "row", _python_rows(name, rows), spool, schema=None if has_transform else schema)


def _undecoded(rows: Any, spool: Spool) -> Any:
    """A data set that gives its images' files. Its own decoding would not name the row of a damaged one."""
    import datasets

    files = datasets.Image(decode=False)
    for column, feature in rows.features.items():
        if spool.takes(column) and isinstance(getattr(feature, "feature", feature), datasets.Image):
            rows = rows.cast_column(column, files if isinstance(feature, datasets.Image) else datasets.List(files))
    return rows


def _python_rows(name: str, rows: Any) -> Iterator[Row]:
    if hasattr(rows, "with_format") and rows.format["type"] != "custom":  # a custom format is the user's transform
        rows = rows.with_format(None)
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
            raise InputError(f'{name}, row {number} is {reprlib.repr(row)}. Write each row as {{"prompt": ...}}.')
        yield number, _plain(row, f"{name}, row {number}")


def _plain(value: Any, where: str, depth: int = 0) -> Any:
    """A copy, as a file would hold it: arrays and tuples are lists, and numpy's numbers are Python's."""
    if depth > MAX_DEPTH:
        raise too_deep(where)
    if isinstance(value, Mapping):
        return {key: _plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where, depth + 1) for item in value]
    if str(getattr(value, "dtype", "")) in ("float16", "float32"):
        value = value.astype(str).astype(float)  # or 0.1 would be 0.10000000149
    return _plain(value.tolist(), where, depth + 1) if hasattr(value, "tolist") else value


def _arithmetic_problems(settings: ArithmeticSettings, held_out: bool) -> list[tuple[str, str]]:
    """Questions and answers. `a + b` and `b + a` are held out together, and the run's seed plays no part."""
    shuffle = random.Random(0).shuffle
    pairs = list(combinations_with_replacement(range(settings.smallest, settings.largest + 1), 2))
    shuffle(pairs)
    cut = min(max(round(len(pairs) * settings.eval_fraction), 1), len(pairs) - 1)
    chosen = pairs[:cut] if held_out else pairs[cut:]
    ordered = [order for a, b in chosen for order in sorted({(a, b), (b, a)})]
    shuffle(ordered)
    return [(f"What is {a} + {b}?", str(a + b)) for a, b in ordered]


def _read_gym(task: str, settings: dict[str, Any], held_out: bool) -> Table:
    try:
        import reasoning_gym
    except ModuleNotFoundError as error:
        raise InputError(
            "reasoning-gym's tasks need the optional package: pip install reasoning-gym==0.1.25"
        ) from error
    if task not in (tasks := reasoning_gym.factory.DATASETS):
        nearest = ", ".join(difflib.get_close_matches(task, tasks, n=3, cutoff=0))
        raise InputError(f"reasoning-gym has no task {task!r}. The nearest are: {nearest}.")
    # Problem i is made from seed + i, so the two seeds are far apart to keep evaluation out of training.
    settings = ({"size": 200, "seed": 10**9} if held_out else {"size": 2000, "seed": 1}) | settings
    try:
        with contextlib.redirect_stdout(sys.stderr):
            entries = list(reasoning_gym.create_dataset(task, **settings))
    except (TypeError, ValueError, AssertionError) as error:
        known = ", ".join(tasks[task][1].__dataclass_fields__)
        raise InputError(f"reasoning-gym cannot make {task}: {error}. Its settings are: {known}.") from error
    # A verifier may depend on the task's settings, such as a precision.
    rows = ({**entry, "task_settings": {} if task == "composite" else settings} for entry in entries)
    return _generated_table(GYM_PREFIX + task, rows, held_out)


def _generated_table(name: str, rows: Iterable[dict[str, Any]], held_out: bool) -> Table:
    return make_table(f"{name} (held out)" if held_out else name, "row", enumerate(rows, start=1))
