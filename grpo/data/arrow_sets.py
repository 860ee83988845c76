"""Reading Parquet and Arrow files, `save_to_disk` folders and hub data sets. Here each column has one type already."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from grpo.data.tables import Table, make_table
from grpo.errors import InputError
from grpo.text_files import VALUE_BYTES, check_unpacked, readable

BATCH_ROWS = 32


def read_arrow_file(path: Path) -> Table:
    from pyarrow import OSFile, ipc, parquet

    with readable(path), OSFile(str(path)) as file:
        if path.suffix.lower() == ".parquet":
            reader = parquet.ParquetFile(file)
            parts = (part for group in reader.metadata.to_dict()["row_groups"] for part in group["columns"])
            check_unpacked(path, sum(p["total_uncompressed_size"] + VALUE_BYTES * p["num_values"] for p in parts))
            return _table(str(path), _bounded(path, reader.iter_batches(BATCH_ROWS)), reader.schema_arrow)
        is_stream = file.read(6) != b"ARROW1"
        reader = ipc.open_stream(str(path)) if is_stream else ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        return _table(str(path), _bounded(path, batches), reader.schema)


def read_data_set(name: str, saved: bool, subset: str | None, split: str, split_key: str) -> Table:
    import datasets

    try:
        loaded = datasets.load_from_disk(name) if saved else {split: datasets.load_dataset(name, subset, split=split)}
    except Exception as error:
        raise InputError(f"Cannot load the data set {name}: {error}\nCheck it, data.subset and {split_key}.") from error
    if isinstance(loaded, dict):
        if split not in loaded:
            raise InputError(f"{name} has no split {split!r}. Set {split_key} to one of: {', '.join(loaded)}.")
        name, loaded = f"{name} ({split})", loaded[split]
    return _table(name, loaded.with_format("arrow").iter(BATCH_ROWS), loaded.data.schema)


def _bounded(path: Path, batches: Iterable[Any], size: int = 0) -> Iterator[Any]:
    for batch in batches:
        size += VALUE_BYTES * batch.num_rows * batch.num_columns
        for part in (batch.slice(start, BATCH_ROWS) for start in range(0, batch.num_rows, BATCH_ROWS)):
            columns = (one.dictionary_decode() if hasattr(one, "dictionary") else one for one in part.columns)
            check_unpacked(path, size := size + sum(column.nbytes for column in columns))
            yield part


def _table(name: str, batches: Iterable[Any], schema: Any) -> Table:
    return make_table(name, "row", enumerate((row for batch in batches for row in batch.to_pylist()), 1), schema=schema)
