"""Reading CSV, TSV and Excel files as spreadsheets and people save them. Every cell is text, as written."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from zipfile import ZipFile

from grpo.data.tables import MAX_ROW_SIZE, Row, Table, make_table, too_large
from grpo.errors import InputError
from grpo.text_files import Notify, check_unpacked, readable
from rewards.records import find_column

HEADER_LINES = 50  # how far down the header may be


def read_csv(name: str, lines: Iterator[str], delimiters: str, expected: Collection[str], notify: Notify) -> Table:
    """The header is the first line that names one of the `expected` columns. Whatever is above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    top = list(islice(lines, HEADER_LINES))
    hint = re.match(r'"?sep=(.)', "".join(top[:1]))  # Excel's
    line, delimiters = _find_header(name, top, hint[1] if hint else delimiters, expected)
    # A header of one column shows no delimiter, so one is put behind it.
    delimiter = csv.Sniffer().sniff(top[line - 1][:2000].strip() + delimiters[0], delimiters).delimiter
    if any(text.strip(" \t\n,;") and "sep=" not in text for text in top[: line - 1]):
        notify(f"the header of {name} is on line {line}. What is above it is taken for a title.")
    table = make_table(name, "line", _rows(name, line, top[line - 1], delimiter, chain(top[line:], lines)), delimiter)
    line, last = table.rows[-1]
    if re.fullmatch(r"(grand )?totals?:?|sum:?", str(next(iter(last.values()), "")).strip(), re.IGNORECASE):
        notify(f"{name}, line {line} looks like a spreadsheet's total, and is read as a row. Remove it if it is none.")
    return table


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[: 2**20]], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(name: str, top: list[str], delimiters: str, expected: Collection[str]) -> tuple[int, str]:
    """Its line, and the delimiters between which it names the most. With none, the user is shown the columns."""

    def merit(line: int, delimiter: str) -> tuple[int, bool]:
        names = list(filter(None, _names(top[line - 1], delimiter)[:100]))
        return sum(any(find_column(column, [cell]) for column in expected) for cell in names), len(names) > 1

    if not (best := {n: max(merit(n, d) for d in delimiters) for n, text in enumerate(top, 1) if text.strip()}):
        raise InputError(f"{name} has no rows.")
    # A later line that names a column is data, unless it follows at once and names more: then the first is a title.
    first = next((line for line in best if best[line][0]), None)
    line = max([n for n in best if n >= first][:2] if first else best, key=lambda n: best[n][0] if first else best[n])
    return line, "".join(d for d in delimiters if merit(line, d) == best[line])


def _rows(name: str, first: int, header: str, delimiter: str, lines: Iterator[str]) -> Iterator[Row]:
    def bounded(size: int = 0) -> Iterator[str]:  # as quotes let a row go on for any number of lines
        for number, text in enumerate(lines, start=first + 1):
            if (size := (0 if number == line else size) + len(text) + 2) > MAX_ROW_SIZE:
                raise too_large(where)
            yield text

    names = _names(header, delimiter)
    if repeated := next((column for column in names if column and names.count(column) > 1), None):
        raise InputError(f"{name}, line {first}: two columns are called {repeated!r}. Rename one.")
    spaced = header.count(f"{delimiter} ") >= len(names) - 1 > 0
    reader = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    width = max(place for place, column in enumerate(["", *names]) if column or not place)
    while True:
        where = f"{name}, line {(line := first + reader.line_num + 1)}"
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


def sheet_lines(path: Path, split: str, notify: Notify) -> Iterator[str]:
    """The sheet that is named like the split, or else the first, as the lines of a CSV file."""
    import openpyxl

    with readable(path), ZipFile(path) as archive, path.open("rb") as file:
        check_unpacked(path, 8 * sum(part.file_size for part in archive.infolist()))  # XML takes more once parsed
        book, width = openpyxl.load_workbook(file, read_only=True, data_only=True), 0
        sheet = book[split] if split in book else book.worksheets[0]
        if others := ", ".join(title for title in book.sheetnames if title != sheet.title):
            notify(f"of {path}, only the sheet {sheet.title} is read. Set the split to choose another: {others}.")
        sheet.reset_dimensions()  # some programs state them wrongly
        for row in sheet.values:
            cells = [f"{cell:.15g}" if isinstance(cell, float) else "" if cell is None else str(cell) for cell in row]
            width = max(width, len(cells))
            quoted = ",".join(cell and '"' + cell.replace('"', '""') + '"' for cell in cells)
            yield quoted + "," * (width - len(cells)) if quoted else ""
