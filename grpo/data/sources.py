"""From a source's path to its tables, whichever kind it is."""

import glob
import re
from collections.abc import Callable, Collection
from pathlib import Path

from grpo.data.arithmetic import arithmetic_problems
from grpo.data.arrow_sets import is_saved_set, read_hub, read_parquet, read_saved_set
from grpo.data.columns import expected_columns
from grpo.data.csv_files import read_csv
from grpo.data.given import read_given
from grpo.data.gym import read_gym
from grpo.data.json_files import read_json
from grpo.data.settings import ARITHMETIC, FILE_SUFFIXES, GIVEN, GYM_PREFIX, DataSettings, Source
from grpo.data.tables import Table, make_table
from grpo.errors import InputError
from grpo.text_files import LEGACY, find_encoding

Notify = Callable[[str], None]


def read_source(source: Source, data: DataSettings, held_out: bool, notify: Notify) -> list[Table]:
    """`source` is one of `data.sources(held_out)`."""
    key, path, split = "data.eval" if held_out else "data.train", Path(source.path), str(source.split)
    if source.path == GIVEN:
        return [read_given(source, held_out)]
    if source.path == ARITHMETIC:
        names = (source.prompt_field or "prompt", source.answer_field or "answer")
        rows = (dict(zip(names, pair, strict=True)) for pair in arithmetic_problems(data.arithmetic, held_out))
        return [make_table(ARITHMETIC + " (held out)" * held_out, "row", enumerate(rows, start=1))]
    if source.path.startswith(GYM_PREFIX):
        return [read_gym(source.path.removeprefix(GYM_PREFIX), source.settings, held_out)]
    if not path.is_absolute():
        return [read_hub(source.path, source.subset, split, f"{key}_split")]
    if path.is_dir() and is_saved_set(path):
        return [read_saved_set(path, split, f"{key}_split")]
    if path.is_dir() and any(path.rglob("*.parquet")):
        return [read_hub(source.path, source.subset, split, f"{key}_split")]
    if path.is_dir():  # it may hold held-out files as well
        raise InputError(f"{key}: {path} is a folder of files. Name one, or a pattern such as {path}/train*.jsonl.")
    return [read_file(file, source, expected_columns(source), notify) for file in _matches(key, path)]


def read_file(path: Path, source: Source, expected: Collection[str], notify: Notify) -> Table:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    if suffix not in FILE_SUFFIXES:
        raise InputError(f"Cannot read {path}. Save it as one of: {', '.join(FILE_SUFFIXES)}.")
    if suffix == ".parquet":
        return read_parquet(path)
    encoding = find_encoding(path, source.encoding, "Save it as UTF-8, or name its encoding in data.encoding.")
    if encoding == LEGACY and not source.encoding:
        notify(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, set data.encoding.")
    if suffix in (".csv", ".tsv"):
        table = read_csv(path, encoding, expected, notify)
        line, last = table.rows[-1]
        if re.fullmatch(r"(grand )?totals?:?|sum:?", str(next(iter(last.values()), "")).strip(), re.IGNORECASE):
            notify(
                f"{path}, line {line} looks like a spreadsheet's total, and is read as a row. Remove it if it is none."
            )
        return table
    return read_json(path, encoding, expected, str(source.split))


def _matches(key: str, path: Path) -> list[Path]:
    """What exists is never taken for a pattern, be it the file or a folder above it."""
    if path.exists() or glob.escape(str(path)) == str(path):
        return [path]
    root = next(folder for folder in path.parents if folder.exists())
    found = sorted(glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
    if not (files := [root / name for name in found if (root / name).is_file()]):
        raise InputError(f"{key}: no file matches {path}. Check the pattern.")
    return files
