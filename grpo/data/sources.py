"""From a source's path to its tables, whichever kind it is."""

import glob
import re
from collections.abc import Collection
from pathlib import Path

from grpo.data.arithmetic import arithmetic_problems
from grpo.data.arrow_sets import read_arrow_file, read_data_set
from grpo.data.columns import expected_columns
from grpo.data.csv_files import read_csv, sheet_lines
from grpo.data.given import read_given
from grpo.data.gym import read_gym
from grpo.data.json_files import read_json
from grpo.data.settings import ARITHMETIC, FILE_SUFFIXES, GIVEN, GYM_PREFIX, DataSettings, Source, file_suffix
from grpo.data.tables import Table, bounded_lines, make_table
from grpo.errors import InputError
from grpo.text_files import Notify, open_text, readable

_HELD_OUT = re.compile(r"(?<![a-z])(h[eo]ld.?out|test|eval|val|valid|validation|dev)(?![a-z])", re.IGNORECASE)


def read_source(source: Source, data: DataSettings, held_out: bool, notify: Notify) -> list[Table]:
    """`source` is one of `data.sources(held_out)`."""
    key, path = "data.eval" if held_out else "data.train", Path(source.path)
    if source.path == GIVEN:
        return [read_given(source, held_out)]
    if source.path == ARITHMETIC:
        names = (source.prompt_field or "prompt", source.answer_field or "answer")
        rows = (dict(zip(names, pair, strict=True)) for pair in arithmetic_problems(data.arithmetic, held_out))
        return [make_table(ARITHMETIC + " (held out)" * held_out, "row", enumerate(rows, start=1))]
    if source.path.startswith(GYM_PREFIX):
        return [read_gym(source.path.removeprefix(GYM_PREFIX), source.settings, held_out)]
    saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    if path.is_absolute() and not saved:
        files = _in_folder(key, path, source, notify) if path.is_dir() else _matches(key, path)
        if tables := [read_file(file, source, expected_columns(source), notify) for file in files]:
            return tables
    return [read_data_set(source.path, saved, source.subset, str(source.split), f"{key}_split")]


def read_file(path: Path, source: Source, expected: Collection[str], notify: Notify) -> Table:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    if not (suffix := file_suffix(path.name)):
        raise InputError(f"Cannot read {path}. Save it as one of: {', '.join(FILE_SUFFIXES)}.")
    if suffix.startswith((".parquet", ".arrow")):
        return read_arrow_file(path)
    if suffix == ".xlsx":
        return read_csv(str(path), sheet_lines(path, str(source.split), notify), ",", expected, notify)
    with open_text(path, source.encoding, "Save it as UTF-8, or name its encoding in data.encoding.", notify) as file:
        if "json" in suffix:
            return read_json(str(path), file, suffix.startswith((".jsonl", ".ndjson")), expected, str(source.split))
        delimiters = "\t,;|" if suffix.startswith(".tsv") else ",;\t|"
        return read_csv(str(path), bounded_lines(file, str(path)), delimiters, expected, notify)


def _in_folder(key: str, folder: Path, source: Source, notify: Notify) -> list[Path]:
    """The split's Parquet files. There are none for what only `datasets` can read or explain, such as a slice."""
    import datasets

    files = sorted(file for file in folder.glob("**/[!.]*") if file_suffix(file.name))
    if not any(file.suffix == ".parquet" for file in files):  # it may hold held-out files as well
        raise InputError(f"{key}: {folder} is a folder of files. Name one, or a pattern such as {folder}/train*.jsonl.")
    with readable(folder):
        splits = datasets.load_dataset_builder(str(folder), source.subset).config.data_files
    found = [Path(file) for file in splits.get(source.split, []) if file.endswith(".parquet")]
    apart = [file for file in found if key == "data.train" and _HELD_OUT.search(file.name) and "train" not in file.name]
    chosen = [file for file in found if file not in apart] or found
    if chosen and (left := [str(file.relative_to(folder)) for file in files if file not in chosen]):
        notify(
            f"{key} leaves out the files of {folder} that their names or its README do not put in the "
            f"split {source.split}: {', '.join(left)}. To choose the files, give a pattern such as *.parquet."
        )
    return chosen


def _matches(key: str, path: Path) -> list[Path]:
    """What exists is never taken for a pattern, be it the file or a folder above it."""
    if path.exists() or glob.escape(str(path)) == str(path):
        return [path]
    root = next(folder for folder in path.parents if folder.exists())
    found = sorted(glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
    if not (files := [root / name for name in found if (root / name).is_file()]):
        raise InputError(f"{key}: no file matches {path}. Check the pattern.")
    return files
