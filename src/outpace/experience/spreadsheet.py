"""Reads a CSV file however a spreadsheet saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from outpace.errors import OutpaceError
from outpace.text import decoded

_MOST_BYTES = 256 << 20
_MOST_BEFORE_HEADER, _MOST_COLUMNS = 30, 1000
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.I)
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3})")


@dataclass(frozen=True)
class Sheet:
    name: str
    header_line: int
    columns: list[str]
    """In lower case, with underscores for spaces."""
    rows: list[tuple[int, dict[str, str]]]
    """Each with its line in the file."""
    decimal_mark: str

    def number(self, cell: str) -> float | None:
        cell, thousands = _GROUPING.sub("", cell), "," if self.decimal_mark == "." else "."
        if _is_grouped(cell, thousands, self.decimal_mark):
            cell = cell.replace(thousands, "")
        cell = cell.replace(self.decimal_mark, ".")
        return float(cell) if len(cell) < 40 and _NUMBER.fullmatch(cell) else None

    def error(self, line: int, cause: str) -> OutpaceError:
        return _error(self.name, line, cause)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise OutpaceError(f"{path} cannot be read: {error.strerror}.", "Check its name.") from None
    if len(content) > _MOST_BYTES:
        raise OutpaceError(f"{path.name} is larger than 256 MiB.", "Split it.")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise OutpaceError(f"{path.name} is a workbook or an archive.", "Save it as CSV.")
    try:
        return decoded(content)
    except UnicodeDecodeError as error:
        return content.decode("cp1252", "replace") if error.encoding == "utf-8" else decoded(content, "replace")


def read(name: str, text: str, is_header: Callable[[list[str]], bool], wanted: str) -> Sheet:
    """Lines before the header, such as a title, are skipped. `wanted` describes the header."""
    lines = io.StringIO(unicodedata.normalize("NFKC", text).rstrip("\x1a"), newline=None).readlines()
    filled = [index for index, line in enumerate(lines) if line.strip(' \t\n,;"')][:_MOST_BEFORE_HEADER]
    for start in filled:
        for delimiter in ",;\t|":
            columns = [_column(cell) for cell in lines[start].split(delimiter)]
            if len(columns) > 1 and is_header(columns):
                (_, header), *cells = _cells(name, lines, start, delimiter)
                columns = list(map(_column, header))
                rows = list(_rows(name, start + 1, columns, cells))
                return Sheet(name, start + 1, columns, rows, _decimal_mark(rows, delimiter))
    raise OutpaceError(
        f"{name}, line {filled[0] + 1}: no header is here or below." if filled else f"{name} is empty.",
        f"A table needs {wanted}.",
    )


def _column(cell: str) -> str:
    return re.sub(r"\s+", "_", cell.strip().strip('"').strip().lower())


def _cells(name: str, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True), start + 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith("\n") and start + reader.line_num == len(lines):
                raise _error(name, line, "a quotation mark is never closed")
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _error(name, line, str(error)) from None


def _rows(
    name: str, header_line: int, columns: list[str], cells: list[tuple[int, list[str]]]
) -> Iterator[tuple[int, dict[str, str]]]:
    if sum(map(bool, columns)) > _MOST_COLUMNS:
        raise _error(name, header_line, f"there are more than {_MOST_COLUMNS:,} columns")
    if twice := [column for column in columns if column and columns.count(column) > 1]:
        raise _error(name, header_line, f"the column {twice[0]!r} is there twice")
    width = max(index for index, column in enumerate(columns) if column) + 1
    for line, row in cells:
        if any(row[len(columns) :]):
            raise _error(name, line, f"{len(row)} cells for {width} columns (a decimal comma needs quotation marks)")
        if [_column(cell) for cell in row[:width]] != columns[:width]:  # tables that were joined repeat the header
            yield line, {column: cell for column, cell in zip(columns, row + [""] * width, strict=False) if column}


def _is_grouped(cell: str, thousands: str, mark: str) -> bool:
    return thousands in cell and bool(re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{mark}]\d*)?", cell))


def _decimal_mark(rows: list[tuple[int, dict[str, str]]], delimiter: str) -> str:
    """1,234 may be either. The numbers that can be read only one way decide, and else the delimiter."""
    # A setting such as 64,64 need not be a number.
    cells = {cell for _, row in rows for column, cell in row.items() if not column.startswith("knob.")}
    marked = (_GROUPING.sub("", cell) for cell in cells if "," in cell or "." in cell)
    numbers = [cell for cell in marked if re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?", cell, re.I)]

    def votes(mark: str, other: str) -> int:
        last = sum(n.rfind(mark) > n.rfind(other) and not _is_grouped(n, mark, other) for n in numbers)
        return last + sum(n.count(other) > 1 and _is_grouped(n, other, mark) for n in numbers)

    if lead := votes(",", ".") - votes(".", ","):
        return "," if lead > 0 else "."
    if delimiter == "," or not any("," in cell or "." in cell for cell in numbers):
        return "," if delimiter == ";" and any("," in cell for _, row in rows for cell in row.values()) else "."
    return "," if delimiter == ";" or any("," in number for number in numbers) else "."


def _error(name: str, line: int, cause: str) -> OutpaceError:
    return OutpaceError(f"{name}, line {line}: {cause}.", "Correct that line.")
