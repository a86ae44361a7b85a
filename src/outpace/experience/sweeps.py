"""A sweep: a table of measured runs, one configuration of one task a row."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outpace.errors import OutpaceError
from outpace.experience import catalogue, spreadsheet
from outpace.experience.spreadsheet import Sheet
from outpace.experience.study import JobProfile, Study, StudyTrial, identity
from outpace.search.results import Fate, Result
from outpace.search.space import Point, Space, Value

_KNOB = "knob."
_FATES: dict[str, Fate] = {"ok": "ran", "oom": "out_of_memory", "failed": "unknown"}
# A column, the profile's field, and the column's unit.
_SIZES = {
    "devices": ("devices", 1),
    "devices_per_node": ("devices_per_node", 1),
    "device_memory_gib": ("capacity_bytes", 2**30),
    "params_b": ("parameters", 1e9),
    "seq_len": ("sequence_length", 1),
    "global_batch": ("global_batch", 1),
}
_KNOWN = {"task", "device", "status", "throughput", "peak_memory_gib", *_SIZES}
_Rows = list[tuple[int, dict[str, str]]]


@dataclass(frozen=True)
class Task:
    name: str
    profile: JobProfile
    space: Space
    points: list[Point]
    results: list[Result]

    def study(self, rows: list[int] | None = None) -> Study:
        """Return the task as a study: all of its rows, or only those with these indexes."""
        chosen = range(len(self.points)) if rows is None else rows
        records = [StudyTrial.of(self.space, self.points[row], self.results[row]) for row in chosen]
        # The same runs are the same study, whichever file brought them.
        content = identity(
            self.profile.model_dump(),
            [record.model_dump() for record in records],
            self.name.casefold(),
        )
        name = (
            self.name if self.name.startswith(("/", "~", ".")) else re.sub("[/:]", " ", self.name)
        )
        return Study(id=content, name=name, profile=self.profile, records=records)


def read(path: Path) -> list[Task]:
    return parse(path, spreadsheet.read_text(path))


def parse(path: Path, text: str) -> list[Task]:
    def is_header(columns: list[str]) -> bool:
        return any(c.startswith(_KNOB) for c in columns) or {"status", "throughput"} <= set(columns)

    sheet = spreadsheet.read(
        path.name, text, is_header, "the columns task, knob.NAME, status and throughput"
    )
    knobs = [column for column in sheet.columns if column.startswith(_KNOB)]
    missing = [column for column in ("status", "throughput") if column not in sheet.columns]
    if not knobs:
        missing.append("knob.NAME")
    if missing:
        raise sheet.error(sheet.header_line, f"the header has no column {missing[0]}")
    tasks: dict[str, _Rows] = {}
    for line, row in sheet.rows:
        if not row.setdefault("task", row.get("device") or "sweep"):
            raise sheet.error(line, "the task is empty")
        tasks.setdefault(row["task"].casefold(), []).append((line, row))
    if not tasks:
        raise sheet.error(sheet.header_line, "no row follows the header")
    return [_task(sheet, knobs, rows) for rows in tasks.values()]


def find(tasks: list[Task], name: str | None) -> Task:
    """Return the task with this name, or the only task if no name is given."""
    found = [
        task for task in tasks if name is None or task.name.casefold() == name.strip().casefold()
    ]
    if len(found) != 1:
        names = ", ".join(repr(task.name) for task in tasks[:20])
        if len(tasks) > 20:
            names += ", ..."
        cause = (
            "The table has several tasks." if name is None else f"The table has no task {name!r}."
        )
        raise OutpaceError(cause, f"Give --task one of: {names}.")
    return found[0]


def _task(sheet: Sheet, knobs: list[str], rows: _Rows) -> Task:
    results = [_result(sheet, line, row) for line, row in rows]
    values = {
        cell: _value(sheet, cell) for cell in {row[knob] for _, row in rows for knob in knobs}
    }
    points = [
        {knob.removeprefix(_KNOB): values[row[knob]] for knob in knobs if row[knob]}
        for _, row in rows
    ]
    names = dict.fromkeys(name for point in points for name in point)
    taken = set[str]()
    if not names:
        raise sheet.error(rows[0][0], "every knob of this task is empty")
    # The most exact name gets the first pick of a mechanism. Values are sorted, so that the order
    # of the rows has no effect.
    ordered = sorted(
        names, key=lambda name: (name not in catalogue.mechanisms(), "micro" not in name, name)
    )
    options = {name: sorted({point.get(name) for point in points}, key=repr) for name in ordered}
    space = Space(
        [catalogue.dimension(name, found, [name], taken) for name, found in options.items()], points
    )
    return Task(rows[0][1]["task"], _profile(sheet, rows), space, points, results)


def _value(sheet: Sheet, cell: str) -> Value:
    number = sheet.number(cell)
    if number is None:
        return {"true": True, "false": False}.get(cell.lower(), cell.lower())
    return int(number) if number.is_integer() else number


def _positive(sheet: Sheet, line: int, row: dict[str, str], column: str) -> float | None:
    """Return the positive number in a cell, or None if the cell is blank, a null marker or zero."""
    cell = row.get(column, "")
    if cell.lower() in ("", "-", "na", "n/a", "#n/a", "nan", "null", "none"):
        return None
    number = sheet.number(cell)
    if number is None or not 0 <= number < (1e30 if column == "throughput" else 1e9):
        raise sheet.error(line, f"{column} must be a number above zero, not {cell!r:.40}")
    return number or None


def _result(sheet: Sheet, line: int, row: dict[str, str]) -> Result:
    fate = _FATES.get(row["status"].lower())
    if fate is None:
        raise sheet.error(line, f"status must be ok, oom or failed, not {row['status']!r:.40}")
    if fate != "ran":
        return Result(fate=fate)
    speed, peak = (
        _positive(sheet, line, row, column) for column in ("throughput", "peak_memory_gib")
    )
    if speed is None:
        raise sheet.error(line, "a run that is ok needs a throughput above zero")
    return Result(speed=speed, peak_bytes=max(1, round(peak * 2**30)) if peak else None)


def _profile(sheet: Sheet, rows: _Rows) -> JobProfile:
    """Return the profile of a task, from the columns on which all of its rows agree.

    Any other column may be a result.
    """
    first = rows[0][1]
    devices = {row["device"].casefold(): line for line, row in reversed(rows) if row.get("device")}
    if len(devices) > 1:
        raise sheet.error(
            sorted(devices.values())[1], f"the task {first['task']!r:.60} is on a second device"
        )
    agreed = [
        column for column in first if len({row[column].casefold() for _, row in rows} - {""}) == 1
    ]
    said = {column: next((line, row) for line, row in rows if row[column]) for column in agreed}
    fields: dict[str, Any] = {}
    for column, (name, unit) in _SIZES.items():
        cells = {row.get(column): (line, row) for line, row in reversed(rows)}
        numbers = list(
            filter(None, {_positive(sheet, line, row, column) for line, row in cells.values()})
        )
        if len(numbers) == 1:
            fields[name] = max(1, round(numbers[0] * unit))
    others = [column for column in said if column not in _KNOWN and not column.startswith(_KNOB)]
    traits = {
        column: catalogue.word(column, said[column][1][column].casefold()) for column in others
    }
    device = said["device"][1]["device"].upper().replace("/", " ") if "device" in said else ""
    on_cpu = bool(re.search(r"\b(CPU|XEON|EPYC|RYZEN)\b", device))
    return JobProfile(device=device, on_cpu=on_cpu, traits=traits, **fields)
