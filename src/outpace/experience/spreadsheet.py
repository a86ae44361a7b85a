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
_MOST_BEFORE_HEADER = 30
_MOST_COLUMNS = 1000
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.I)
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3})")


@dataclass(frozen=True)
class Sheet:
    name: str
    header_line: int
    columns: list[str]
    """The column names in lower case, with underscores for spaces."""
    rows: list[tuple[int, dict[str, str]]]
    """Each row's line number in the file, and its cells by column."""
    decimal_mark: str

    def number(self, cell: str) -> float | None:
        """Return the number in a cell, read with the sheet's decimal mark, or None."""
        cell = _GROUPING.sub("", cell)
        thousands = "," if self.decimal_mark == "." else "."
        if _is_grouped(cell, thousands, self.decimal_mark):
            cell = cell.replace(thousands, "")
        cell = cell.replace(self.decimal_mark, ".")
        return float(cell) if len(cell) < 40 and _NUMBER.fullmatch(cell) else None

    def error(self, line: int, cause: str) -> OutpaceError:
        return _error(self.name, line, cause)


def read_text(path: Path) -> str:
    """Read a text file, falling back to Windows-1252 if it is not valid UTF-8."""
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
        if error.encoding == "utf-8":
            return content.decode("cp1252", "replace")
        return decoded(content, "replace")


def read(name: str, text: str, is_header: Callable[[list[str]], bool], wanted: str) -> Sheet:
    """Parse a table, finding its header, its delimiter and its decimal mark.

    Lines before the header, such as a title, are skipped. `wanted` describes the header in the
    error for a table that has none.
    """
    normalized = unicodedata.normalize("NFKC", text).rstrip("\x1a")
    lines = io.StringIO(normalized, newline=None).readlines()
    filled = [index for index, line in enumerate(lines) if line.strip(' \t\n,;"')]
    for start in filled[:_MOST_BEFORE_HEADER]:
        for delimiter in ",;\t|":
            columns = [_column(cell) for cell in lines[start].split(delimiter)]
            if len(columns) > 1 and is_header(columns):
                (_, header), *cells = _cells(name, lines, start, delimiter)
                columns = list(map(_column, header))
                rows = list(_rows(name, start + 1, columns, cells))
                return Sheet(name, start + 1, columns, rows, _decimal_mark(rows, delimiter))
    raise OutpaceError(
        f"{name}, line {filled[0] + 1}: no header is here or below."
        if filled
        else f"{name} is empty.",
        f"A table needs {wanted}.",
    )


def _column(cell: str) -> str:
    return re.sub(r"\s+", "_", cell.strip().strip('"').strip().lower())


def _cells(
    name: str, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    line = start + 1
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
            raise _error(
                name,
                line,
                f"{len(row)} cells for {width} columns (a decimal comma needs quotation marks)",
            )
        # Tables that were joined repeat the header.
        is_header = [_column(cell) for cell in row[:width]] == columns[:width]
        if not is_header:
            padded = zip(columns, row + [""] * width, strict=False)
            yield line, {column: cell for column, cell in padded if column}


def _is_grouped(cell: str, thousands: str, mark: str) -> bool:
    return thousands in cell and bool(
        re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{mark}]\d*)?", cell)
    )


def _decimal_mark(rows: list[tuple[int, dict[str, str]]], delimiter: str) -> str:
    """Return the table's decimal mark, "." or ",".

    A number such as 1,234 can be read either way. The numbers that can be read only one way decide,
    and failing that the delimiter.
    """
    # A setting such as 64,64 need not be a number.
    cells = {
        cell for _, row in rows for column, cell in row.items() if not column.startswith("knob.")
    }
    marked = (_GROUPING.sub("", cell) for cell in cells if "," in cell or "." in cell)
    numbers = [cell for cell in marked if re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?", cell, re.I)]

    def votes(mark: str, other: str) -> int:
        last = sum(
            n.rfind(mark) > n.rfind(other) and not _is_grouped(n, mark, other) for n in numbers
        )
        return last + sum(n.count(other) > 1 and _is_grouped(n, other, mark) for n in numbers)

    if lead := votes(",", ".") - votes(".", ","):
        return "," if lead > 0 else "."
    if delimiter == "," or not any("," in cell or "." in cell for cell in numbers):
        has_comma = any("," in cell for _, row in rows for cell in row.values())
        return "," if delimiter == ";" and has_comma else "."
    return "," if delimiter == ";" or any("," in number for number in numbers) else "."


def _error(name: str, line: int, cause: str) -> OutpaceError:
    return OutpaceError(f"{name}, line {line}: {cause}.", "Correct that line.")
