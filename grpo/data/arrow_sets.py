"""Reading Parquet files, `save_to_disk` folders and hub data sets. Here each column has one type already."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from grpo.data.tables import Table, make_table
from grpo.errors import InputError

BATCH_ROWS = 256


def _table(name: str, batches: Iterable[Any]) -> Table:
    return make_table(name, "row", enumerate((row for batch in batches for row in batch.to_pylist()), start=1))


def read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return _table(str(path), file.iter_batches(BATCH_ROWS))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as a Parquet file: {error}") from error


def is_saved_set(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def read_saved_set(folder: Path, split: str, split_key: str) -> Table:
    import datasets

    try:
        with _no_progress_bars():
            saved = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"Cannot read {folder} as a save_to_disk folder: {error}") from error
    if not isinstance(saved, datasets.DatasetDict):
        return _table(str(folder), saved.with_format("arrow").iter(BATCH_ROWS))
    if split not in saved:
        raise InputError(f"{folder} has no split {split!r}. Set {split_key} to one of: {', '.join(saved)}.")
    return _table(f"{folder} ({split})", saved[split].with_format("arrow").iter(BATCH_ROWS))


def read_hub(name: str, subset: str | None, split: str, split_key: str) -> Table:
    import datasets

    try:
        loaded = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        raise InputError(
            f"Cannot load the data set {name} (subset {subset}, split {split}): {error}\n"
            f"Check the id, data.subset and {split_key}, or give a file."
        ) from error
    return _table(f"{name} ({split})", loaded.with_format("arrow").iter(BATCH_ROWS))


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    import datasets

    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()
