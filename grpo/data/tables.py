"""`Table`, with the limits on its rows, and a reader for each file format.

Text formats are parsed here because `datasets` forces one type on a column, which would turn the answer "007" into 7.
A JSON value keeps its own type, and every cell of a CSV or Excel file stays the text that was written.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from grpo.config.data import FILE_SUFFIXES, Source, file_suffix
from grpo.config.text_files import VALUE_BYTES, check_unpacked, explain_read_errors, open_text
from grpo.data.spool import Spool
from grpo.errors import InputError, logger
from rewards.records import find_column

MAX_ROW_SIZE = 16 * 2**20  # characters
MAX_DEPTH = 64
MAX_COLUMNS = 1000
MAX_VALUES = 4 * 10**6  # in a row of a file that is parsed whole, counted by its commas and brackets
HEADER_LINES = 50  # how far down the header may be
BATCH_ROWS = 32  # of Arrow data, which are converted to Python at once

Row = tuple[int, dict[str, Any]]  # its number, from 1, and its cells


@dataclass(frozen=True)
class Table:
    """The rows of one file, one split of a hub data set or one generated task."""

    name: str
    unit: str  # what a row's number counts: line or row
    rows: list[Row]
    columns: tuple[str, ...]  # a row may leave some out
    delimiter: str  # of a CSV file
    schema: Any  # of Arrow data
    folder: Path = Path()  # from which its paths count


def make_table(
    name: str, unit: str, rows: Iterable[Row], spool: Spool | None = None, delimiter: str = "", schema: Any = None
) -> Table:
    """Raises InputError at the first row that breaks a limit, without reading the rest."""
    columns: dict[str, str] = {}
    kept = []
    for number, cells in rows:
        where = f"{name}, {unit} {number}"
        _check_row(spool.row(cells, where) if spool else cells, where)
        # All rows share one string for each column's name, to save memory.
        kept.append((number, {columns.setdefault(key, key): value for key, value in cells.items()}))
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"{where}: over the limit of {MAX_COLUMNS:,} columns. Nest some under one key.")
    if not kept:
        raise InputError(f"{name} has no rows.")
    return Table(name, unit, kept, tuple(columns), delimiter, schema)


def read_file(path: Path, source: Source, expected: Collection[str], spool: Spool | None = None) -> Table:
    return replace(_read_file(path, source, expected, spool or Spool(source)), folder=path.parent)


def _read_file(path: Path, source: Source, expected: Collection[str], spool: Spool) -> Table:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    if not (suffix := file_suffix(path.name)):
        raise InputError(f"Cannot read {path}. Save it as one of: {', '.join(FILE_SUFFIXES)}.")
    if suffix.startswith((".parquet", ".arrow")):
        return _read_arrow_file(path, spool)
    if suffix == ".xlsx":
        return _read_csv(str(path), _sheet_lines(path, str(source.split)), ",", expected, spool)
    with open_text(path, source.encoding, "Save it as UTF-8, or name its encoding in data.encoding.") as file:
        if "json" in suffix:
            by_line = suffix.startswith((".jsonl", ".ndjson"))
            return _read_json(str(path), file, by_line, expected, str(source.split), spool)
        delimiters = "\t,;|" if suffix.startswith(".tsv") else ",;\t|"
        return _read_csv(str(path), _bounded_lines(file, str(path)), delimiters, expected, spool)


def _bounded_lines(file: IO[str], name: str) -> Iterator[str]:
    """The file's lines. An overlong line is refused before all of it is in memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), start=1):
        if len(line) > MAX_ROW_SIZE:
            raise _too_large(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")  # a byte-order mark in the middle is where two files were joined


def _too_large(where: str) -> InputError:
    return InputError(f"{where}: the row is over the limit of {MAX_ROW_SIZE:,} characters. Shorten or remove it.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def _check_row(cells: Any, where: str) -> None:
    if not isinstance(cells, dict):
        raise InputError(f'{where}: not an object. Write it as {{"prompt": ...}}.')
    size, level = 0, [*cells, *cells.values()]
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, (str, bytes)) else 1
            if isinstance(value, (dict, list)):
                inner += [*value, *value.values()] if isinstance(value, dict) else value
        if size + len(inner) > MAX_ROW_SIZE:
            raise _too_large(where)
        if not (level := inner):
            return
    raise too_deep(where)


def _read_json(name: str, file: IO[str], by_line: bool, expected: Collection[str], split: str, spool: Spool) -> Table:
    """The `expected` columns tell a row from an object that merely wraps the rows."""
    is_array_or_indented = re.match(r"\s*(\[\s*\{|\{\s*\n)", file.read(4096))
    file.seek(0)
    if by_line and not is_array_or_indented:
        lines = enumerate(_bounded_lines(file, name), start=1)
        rows = (row for number, line in lines for row in _json_values(name, line.rstrip("\n"), number))
        return make_table(name, "line", rows, spool)
    _refuse_huge_rows(name, text := file.read(), expected)
    values = list(_json_values(name, text, 1))
    if len(values) == 1 and (records := _unwrap(name, values[0][1], expected, split)) is not None:
        return make_table(name, "row", enumerate(records, start=1), spool)
    return make_table(name, "line", values, spool)


def _refuse_huge_rows(name: str, text: str, expected: Collection[str]) -> None:
    """The JSON parser cannot be interrupted, so the rows are measured first, from one column's key to the next."""
    key = re.search(rf'"({"|".join(map(re.escape, expected))})"\s*:', text[:MAX_ROW_SIZE], re.IGNORECASE)
    starts = (found.start() for found in re.finditer(re.escape(key[0]), text)) if key else ()
    for start, end in pairwise(chain([0], starts, [len(text)])):
        if end - start > MAX_VALUES and sum(text.count(mark, start, end) for mark in ",[{") > MAX_VALUES:
            where = f"{name}, line " + str(text.count("\n", 0, start) + 1)
            raise InputError(f"{where}: the row is over the limit of {MAX_VALUES:,} values. Shorten or remove it.")


_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _json_values(name: str, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line on which it starts."""
    line, counted, end = first_line, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}: not JSON ({error.msg}, at column {error.colno})"
            raise InputError(f"{name}, {place}. Mend or remove that row.") from error
        except ValueError as error:
            raise InputError(f"{name}, line {line}: {error}. Mend or remove that row.") from error
        except RecursionError:
            raise too_deep(f"{name}, line {line}") from None
        yield line, value


def _unwrap(name: str, value: Any, expected: Collection[str], split: str) -> list[Any] | None:
    """The rows inside a file's only JSON value, or None if that value is itself a row."""
    if not isinstance(value, dict) or len(value) > MAX_COLUMNS:
        return value if isinstance(value, list) else None
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    holds_rows = any(find_column(n, list(value[key][0])[:MAX_COLUMNS]) for key in lists for n in expected)
    if holds_rows or not (known := [column for n in expected if (column := find_column(n, value))]):
        if len(lists) > 1 and split not in lists:
            raise InputError(f"{name} holds several lists. Set the source's split to one of: {', '.join(lists)}.")
        return value[split if split in lists else lists[0]] if lists else None
    # The data may be stored column by column, as datasets' to_dict and pandas' to_json write it.
    if all(isinstance(column, dict) for column in value.values()):
        return [{n: column.get(key) for n, column in value.items()} for key in value[known[0]]]
    by_column = all(isinstance(column, list) and len(column) == len(value[known[0]]) for column in value.values())
    if by_column and not any(isinstance(item, dict) for item in value[known[0]]):  # those are one row's messages
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return None


def _read_csv(name: str, lines: Iterator[str], delimiters: str, expected: Collection[str], spool: Spool) -> Table:
    """The header is the first line that names one of the `expected` columns. Whatever is above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    top = list(islice(lines, HEADER_LINES))
    hint = re.match(r'"?sep=(.)', "".join(top[:1]))  # Excel's way to name the delimiter
    line, delimiters = _find_header(name, top, hint[1] if hint else delimiters, expected)
    # A header of one column shows no delimiter, so one is put behind it.
    delimiter = csv.Sniffer().sniff(top[line - 1][:2000].strip() + delimiters[0], delimiters).delimiter
    if any(text.strip(" \t\n,;") and "sep=" not in text for text in top[: line - 1]):
        logger.warning(f"the header of {name} is on line {line}. What is above it is taken for a title.")
    rows = _csv_rows(name, line, top[line - 1], delimiter, chain(top[line:], lines))
    table = make_table(name, "line", rows, spool, delimiter)
    line, last = table.rows[-1]
    if re.fullmatch(r"(grand )?totals?:?|sum:?", str(next(iter(last.values()), "")).strip(), re.IGNORECASE):
        logger.warning(
            f"{name}, line {line} looks like a spreadsheet's total, and is read as a row. Remove it if it is none."
        )
    return table


def _header_names(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[: 2**20]], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(name: str, top: list[str], delimiters: str, expected: Collection[str]) -> tuple[int, str]:
    """The header's line number, and the delimiters that split it into the most `expected` columns."""

    def score(line: int, delimiter: str) -> tuple[int, bool]:
        names = list(filter(None, _header_names(top[line - 1], delimiter)[:100]))
        return sum(any(find_column(column, [cell]) for column in expected) for cell in names), len(names) > 1

    if not (best := {n: max(score(n, d) for d in delimiters) for n, text in enumerate(top, 1) if text.strip()}):
        raise InputError(f"{name} has no rows.")
    if first := next((line for line in best if best[line][0]), None):
        # A later line that names a column is data, unless it comes next and names more. Then the first is a title.
        line = max([n for n in best if n >= first][:2], key=lambda n: best[n][0])
    else:  # any likely line will do, so that the error about a missing column can list its names
        line = max(best, key=lambda n: best[n])
    return line, "".join(d for d in delimiters if score(line, d) == best[line])


def _csv_rows(name: str, first: int, header: str, delimiter: str, lines: Iterator[str]) -> Iterator[Row]:
    def bounded() -> Iterator[str]:
        """Limits the row that starts at `line`, as quotes let it go on for any number of lines."""
        size = 0
        for number, text in enumerate(lines, start=first + 1):
            size = (0 if number == line else size) + len(text) + 2
            if size > MAX_ROW_SIZE:
                raise _too_large(where)
            yield text

    names = _header_names(header, delimiter)
    if repeated := next((column for column in names if column and names.count(column) > 1), None):
        raise InputError(f"{name}, line {first}: two columns are called {repeated!r}. Rename one.")
    spaced = header.count(f"{delimiter} ") >= len(names) - 1 > 0
    reader = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    width = max((place for place, column in enumerate(names, start=1) if column), default=0)
    while True:
        line = first + reader.line_num + 1
        where = f"{name}, line {line}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise InputError(f"{where}: a cell's quotes do not close. Quote it, and double those in it.") from error
        stripped = [cell.strip(" \t\n\xa0\x1a") for cell in cells]
        if not any(stripped) or stripped == names:  # a repeated header is where two files were joined
            continue
        if len(cells) < width or any(stripped[len(names) :]):
            raise InputError(
                f"{where} has {len(cells)} cells, and the header on line {first} has {len(names)}. Put a cell that "
                f"holds {delimiter!r} in quotes, leave no cell out, and remove any line that is not a row."
            )
        if any(stripped[width:]):
            raise InputError(f"{where} has a cell beyond the header's last name. Quote the cell that was split there.")
        parts = "\t".join(cells).split("\n") if delimiter == "\t" and width > 1 else []
        if len(parts) > 1 and all(part.count("\t") == len(names) - 1 for part in parts):
            raise InputError(f"{where}: a quote there joins {len(parts)} rows into one. Quote the cell, and double it.")
        yield line, {key: cells[place] if stripped[place] else None for place, key in enumerate(names) if key}


def _sheet_lines(path: Path, split: str) -> Iterator[str]:
    """The sheet that is named like the split, or else the first, as the lines of a CSV file."""
    import openpyxl

    with explain_read_errors(path), ZipFile(path) as archive, path.open("rb") as file:
        check_unpacked(path, 8 * sum(part.file_size for part in archive.infolist()))  # XML takes more once parsed
        book, width = openpyxl.load_workbook(file, read_only=True, data_only=True), 0
        sheet = book[split] if split in book else book.worksheets[0]
        if others := ", ".join(title for title in book.sheetnames if title != sheet.title):
            logger.warning(
                f"of {path}, only the sheet {sheet.title} is read. Set the split to choose another: {others}."
            )
        sheet.reset_dimensions()  # some programs state them wrongly
        for row in sheet.values:
            cells = [f"{cell:.15g}" if isinstance(cell, float) else "" if cell is None else str(cell) for cell in row]
            width = max(width, len(cells))
            quoted = ",".join(cell and '"' + cell.replace('"', '""') + '"' for cell in cells)
            yield quoted + "," * (width - len(cells)) if quoted else ""


def _read_arrow_file(path: Path, spool: Spool) -> Table:
    from pyarrow import OSFile, ipc, parquet

    with explain_read_errors(path), OSFile(str(path)) as file:
        if path.suffix.lower() == ".parquet":
            reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)  # or it reads whole row groups
            parts = (part for group in reader.metadata.to_dict()["row_groups"] for part in group["columns"])
            check_unpacked(path, sum(p["total_uncompressed_size"] + VALUE_BYTES * p["num_values"] for p in parts))
            batches = _bounded_batches(path, reader.iter_batches(BATCH_ROWS))
            return _arrow_table(str(path), batches, reader.schema_arrow, spool)
        is_stream = file.read(6) != b"ARROW1"
        reader = ipc.open_stream(str(path)) if is_stream else ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        return _arrow_table(str(path), _bounded_batches(path, batches), reader.schema, spool)


def read_data_set(name: str, saved: bool, subset: str | None, split: str, split_key: str, spool: Spool) -> Table:
    """Reads a hub data set or, if `saved`, a folder that `save_to_disk` wrote."""
    import datasets

    try:
        loaded = datasets.load_from_disk(name) if saved else {split: datasets.load_dataset(name, subset, split=split)}
    except Exception as error:
        raise InputError(f"Cannot load the data set {name}: {error}\nCheck it, data.subset and {split_key}.") from error
    folder = Path(name) if Path(name).is_dir() else Path()
    if isinstance(loaded, dict):
        if split not in loaded:
            raise InputError(f"{name} has no split {split!r}. Set {split_key} to one of: {', '.join(loaded)}.")
        name, loaded = f"{name} ({split})", loaded[split]
    table = _arrow_table(name, loaded.with_format("arrow").iter(BATCH_ROWS), loaded.data.schema, spool)
    return replace(table, folder=folder)


def _bounded_batches(path: Path, batches: Iterable[Any]) -> Iterator[Any]:
    size = 0
    for batch in batches:
        size += VALUE_BYTES * batch.num_rows * batch.num_columns
        for part in (batch.slice(start, BATCH_ROWS) for start in range(0, batch.num_rows, BATCH_ROWS)):
            columns = (one.dictionary_decode() if hasattr(one, "dictionary") else one for one in part.columns)
            size += sum(column.nbytes for column in columns)
            check_unpacked(path, size)
            yield part


def _arrow_table(name: str, batches: Iterable[Any], schema: Any, spool: Spool) -> Table:
    rows = (row for batch in batches for row in batch.to_pylist())
    return make_table(name, "row", enumerate(rows, start=1), spool, schema=schema)
