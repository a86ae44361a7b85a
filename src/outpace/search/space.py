"""What may be tried: settings with their values, and which combinations of them are valid."""

import itertools
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Value = bool | int | float | str
Point = dict[str, Value]
"""The settings that differ from the baseline. Without a baseline, all of them."""
Array = NDArray[np.float64]
Rows = NDArray[np.intp]
"""One point a row, as the index of each dimension's value."""
Columns = dict[str, Array]
"""Points in the terms that all jobs share: for each mechanism, the code of its value."""

UNSET = -1.0
_MOST_LISTED = 2048
_SAMPLES = 256


def code(value: Value | None) -> float:
    """An amount stands for itself. Anything else is negative, and can only be equal or unequal."""
    if value is None:
        return UNSET
    if not isinstance(value, str) and 0 <= value < math.inf:
        return float(value)
    return -2.0 - zlib.crc32(str(value).encode(errors="replace"))


@dataclass(frozen=True)
class Dimension:
    """A setting, or a patch with the values false and true."""

    name: str
    values: tuple[Value | None, ...]
    """With a baseline, its value comes first."""
    key: str = ""
    """Its name in the terms that all jobs share."""
    amounts: tuple[Value | None, ...] = ()
    """The values in those terms: `--no-compile` set to true is no compiling."""
    known: bool = False
    """The key is a mechanism of the catalogue."""
    slow_start: bool = False
    when: Point = field(default_factory=dict)
    """It leaves the baseline's value only while other settings have these."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", self.key or self.name)

    @property
    def shared_values(self) -> tuple[Value | None, ...]:
        return self.amounts or self.values


class Space:
    """Every combination around a baseline or, given `listed`, only those points and no baseline."""

    def __init__(self, dimensions: list[Dimension], listed: list[Point] | None = None) -> None:
        self.dimensions = dimensions
        self.has_baseline = listed is None
        self._indexes = [{value: index for index, value in enumerate(d.values)} for d in dimensions]
        self._sizes = np.array([len(d.values) for d in dimensions], dtype=np.intp)
        self.vocabulary = {d.key: np.array([code(value) for value in d.shared_values]) for d in dimensions}
        self.all_rows: Rows | None = None
        """None when there are too many to list."""
        if listed is not None:
            self.all_rows = distinct(self.rows(listed))
        elif math.prod(len(d.values) for d in dimensions) <= _MOST_LISTED:
            self.all_rows = self.valid(np.array(list(itertools.product(*map(range, self._sizes))), dtype=np.intp))

    def rows(self, points: list[Point]) -> Rows:
        lookups = list(zip(self.dimensions, self._indexes, strict=True))
        found = [[index.get(point.get(d.name), 0) for d, index in lookups] for point in points]
        return np.array(found, dtype=np.intp).reshape(len(points), len(lookups))

    def row_of(self, changes: Iterable[tuple[int, int]]) -> Rows:
        """The baseline, but for these pairs of a dimension and the index of its value."""
        changed = dict(changes)
        return np.array([changed.get(place, 0) for place in range(len(self.dimensions))], dtype=np.intp)

    def point(self, row: Rows) -> Point:
        chosen = [(d, d.values[i]) for d, i in zip(self.dimensions, row, strict=True) if i or not self.has_baseline]
        return {d.name: value for d, value in chosen if value is not None}

    def columns(self, rows: Rows) -> Columns:
        return {key: codes[rows[:, index]] for index, (key, codes) in enumerate(self.vocabulary.items())}

    def nearest(self, codes: dict[str, float]) -> Rows | None:
        """A point of another job, with the baseline's value where this one lacks its own. None if it is not listed."""
        row = np.array([np.argmax(own == codes.get(key)) for key, own in self.vocabulary.items()], dtype=np.intp)
        if self.has_baseline or self.all_rows is None:
            return np.asarray(self.valid(row[None])[0])
        whole = all(codes.get(key) in own for key, own in self.vocabulary.items())
        return row if whole and (self.all_rows == row).all(axis=1).any() else None

    def valid(self, rows: Rows) -> Rows:
        """The distinct points that remain when each setting whose condition is unmet is put back."""
        rows, places = rows.copy(), {d.name: index for index, d in enumerate(self.dimensions)}
        conditions = [(places[d.name], places[n], value) for d in self.dimensions for n, value in d.when.items()]
        for own, other, value in conditions * len(conditions):  # conditions may form a chain
            rows[rows[:, other] != self._indexes[other].get(value, -1), own] = 0
        return distinct(rows)

    def neighbours(self, rows: Rows) -> Rows:
        """Those rows, and all that differ from one of them in one setting."""
        places = np.repeat(np.arange(len(self._sizes)), self._sizes)
        moved = np.repeat(rows[:, None, :], len(places), axis=1)
        moved[:, np.arange(len(places)), places] = np.concatenate([np.arange(size) for size in self._sizes])
        return self.valid(moved.reshape(-1, len(self._sizes)))

    def sample(self, around: Rows, generator: np.random.Generator) -> Rows:
        """Points at every distance from those, up to wholly random ones."""
        fresh = generator.integers(self._sizes, size=(_SAMPLES, len(self._sizes)))
        redrawn = generator.random(fresh.shape) < generator.random((_SAMPLES, 1)) ** 2
        return self.valid(np.where(redrawn, fresh, around[generator.integers(len(around), size=_SAMPLES)]))


def distinct(rows: Rows) -> Rows:
    return rows[list({row.tobytes(): index for index, row in enumerate(rows)}.values())]
