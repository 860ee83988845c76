"""Reading CSV and TSV as spreadsheets and people save them. Every cell is text, as written."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

from grpo.data.tables import MAX_ROW_SIZE, Row, Table, bounded_lines, make_table, too_large
from grpo.errors import InputError
from rewards.records import find_column

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEADER_LINES = 50  # how far down the header may be


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


def read_csv(path: Path, encoding: str, expected: Collection[str], notify: Callable[[str], None]) -> Table:
    """The header is the first line that names one of the `expected` columns. Whatever is above it is a title."""
    before = csv.field_size_limit(MAX_ROW_SIZE)
    try:
        with path.open(encoding=encoding) as file:  # any line ending becomes \n, within a cell too
            lines = bounded_lines(file, str(path))
            top = list(islice(lines, HEADER_LINES))
            header = _find_header(path, top, expected)
            if any(line.strip(" \t\n,;") and "sep=" not in line for line in top[: header.line - 1]):
                notify(f"the header of {path} is on line {header.line}. What is above it is taken for a title.")
            return make_table(str(path), "line", _rows(path, header, chain(top[header.line :], lines)))
    finally:
        csv.field_size_limit(before)


def _find_header(path: Path, lines: list[str], expected: Collection[str]) -> _Header:
    delimiters = sorted(DELIMITERS, key=lambda d: d != "\t") if path.suffix.lower() == ".tsv" else list(DELIMITERS)
    if lines and (hint := re.match(r'"?sep=(.)', lines[0])):  # Excel's
        delimiters = [hint[1]]
    candidates = [
        _Header(number, [cell.strip() for cell in cells], delimiter, line.count(f"{delimiter} ") >= len(cells) - 1 > 0)
        for number, line in enumerate(lines, start=1)
        for delimiter in delimiters
        if any(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
    ]
    if not candidates:
        raise InputError(f"{path} has no rows.")

    def known(header: _Header) -> int:
        return sum(any(find_column(name, [cell]) for name in expected) for cell in header.names[:100])

    # The best reading of each line that names a column. Only the first can be the header: a later one is data,
    # unless it follows at once and names more, which makes the first a title.
    lines_read = [max(readings, key=known) for _, readings in groupby(candidates, lambda header: header.line)]
    place = next((place for place, header in enumerate(lines_read) if known(header)), None)
    if place is None:  # its columns will be listed for the user to choose from
        return max(candidates, key=lambda header: sum(map(bool, header.names)) > 1)
    best = max(lines_read[place : place + 2], key=known)
    named = [name for name in best.names if name]
    if len(set(named)) < len(named):
        repeated = next(name for name in named if named.count(name) > 1)
        raise InputError(f"{path}, line {best.line}: two columns are called {repeated!r}. Rename one.")
    return best


def _rows(path: Path, header: _Header, lines: Iterable[str]) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    width = max(place for place, name in enumerate(["", *header.names]) if name or not place)
    while True:
        where = f"{path}, line {(line := header.line + reader.line_num + 1)}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from error
            raise InputError(
                f"{where}: a cell's quotes do not close ({error}). Put the cell in quotes, and double those within it."
            ) from error
        if cells is None:
            return
        stripped = [cell.strip(" \t\n\xa0\x1a") for cell in cells]
        if not any(stripped) or stripped == header.names:  # a repeated header is where two files were joined
            continue
        if len(cells) < width or any(stripped[max(width, len(header.names)) :]):
            raise InputError(
                f"{where} has {len(cells)} cells, and the header on line {header.line} has {len(header.names)}, "
                f"between {DELIMITERS.get(header.delimiter, 'delimiters')}. Put a cell that holds one in quotes, "
                "leave no cell out, and remove any line that is not a row."
            )
        if any(stripped[width:]):
            raise InputError(f"{where} has a cell beyond the header's last name. Quote the cell that was split there.")
        parts = "\t".join(cells).split("\n") if header.delimiter == "\t" and width > 1 else []
        if len(parts) > 1 and all(part.count("\t") == len(header.names) - 1 for part in parts):
            raise InputError(f"{where}: a quote there joins {len(parts)} rows into one. Quote the cell, and double it.")
        named = zip(header.names, cells, stripped, strict=False)
        yield line, {name: cell if filled else None for name, cell, filled in named if name}
