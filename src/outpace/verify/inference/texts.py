"""Compares two texts: words, whole numbers and order exactly, and other numbers within tolerance.

What a job says about its own running, such as times and batch counts, is left out.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import pdtrc

from outpace.units import count
from outpace.verify.evidence import Array
from outpace.verify.inference import bounds
from outpace.verify.inference.evidence import Comparison
from outpace.verify.tolerance import FACTOR

# A whole number that float64 cannot hold counts as a word.
_NUMBER = re.compile(
    r"(?<![\w.])([-+]?(?:\d+\.\d+|\d+\.(?=[\s,\]e)])|\d{1,15}(?!\d))(?:[eE][-+]?\d+)?)"
)
_WORD = re.compile(r"[^\W\d]+")
_NOISE = re.compile(r"\d{2,4}[-/]\d\d[-/]\d{2,4}[ T_-]+\d\d[:-]\d\d[\d:.,+-]*|, grad_fn=<\w+>")
_CLOCK = re.compile(r"\b\d\d?:\d\d(:\d\d)?([.,]\d+)?")
_ABOUT_THE_RUN = re.compile(
    r"(?i)(^|[\W_])(time|timestamp|runtime|elapsed|took|latency|throughput|speed|eta|seconds?|secs?"
    r"|ms|memory|mem|rss|batch(es)?|bs|threads|workers)"
    r"([ _-]?(size|taken|spent|used|usage|per[ _]\w+|m?s|[mg]i?b|\(\w+\)))?[\"']? *[:=]? *$"
)
_UNIT = re.compile(
    r"(?i)\s*([mµun]?s|secs?|seconds?|min|minutes?|[kmg]i?b|batch(es)?|threads?|workers?"
    r"|\w*\s*(/|per )(s|sec|second|it))\b"
)
_PROGRESS = re.compile(
    r"(?i)(step|iter(ation)?|chunk|process(ed|ing)|progress|done|finished|coded|embedded)\W*\0"
    r"|\0( \w+)? (done|processed|finished)|\0 ?(/|of) ?\0|\0%"
)
_COUNTER = re.compile(r"\b[01] ?(?:/|of) ?(\d+)")
_MOST_SORTS_OF_PROGRESS = 3
_MOST_COLUMNS = 16
_GROSS = 0.25
_RARE = 0.01


@dataclass(frozen=True)
class _Line:
    text: str
    pattern: str
    """The text with a null in place of each number."""
    numbers: list[str]


def _lines(text: str, is_a_log: bool) -> list[_Line]:
    found = []
    for line in _NOISE.sub("", text).split("\n"):
        if is_a_log:  # printed arrays are aligned by their values
            line = " ".join(_CLOCK.sub("", line.rstrip("\r").rpartition("\r")[2]).split())
            line = re.sub(r"(?<=[\[(]) | (?=[\]),])", "", line)
        parts = _NUMBER.split(line)
        if line or not is_a_log:
            found.append(_Line(line, "\0".join(parts[::2]), parts[1::2]))
    return found


@dataclass(frozen=True)
class _Numbers:
    values: Array
    units: Array
    """The worth of the last digit, or zero for a whole number."""

    @classmethod
    def of(cls, lines: list[_Line]) -> "_Numbers":
        texts = [number.lower() for line in lines for number in line.numbers]

        def unit(text: str) -> float:
            digits, _, exponent = text.partition("e")
            if "." not in digits and not exponent:
                return 0.0
            return float(f"1e{int(exponent[:4] or 0) - len(digits.partition('.')[2])}")

        values = np.nan_to_num(np.array([float(text) for text in texts]))
        return cls(values, np.nan_to_num(np.array([unit(text) for text in texts])))

    def gaps(self, other: "_Numbers") -> tuple[Array, Array]:
        """Return the differences, and the step by which printing rounds both numbers."""
        both = (self.units > 0) & (other.units > 0)
        steps = np.where(both, np.minimum(self.units, other.units), self.units + other.units)
        return np.abs(self.values - other.values), steps


def _columns(lines: list[_Line]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return each number's column, and whether it is about the run and not a result.

    Numbers share a column if the same word comes before them, and in short lines the same place.
    """
    numbers: dict[tuple[str, int], int] = {}
    known: dict[str, list[tuple[int, bool]]] = {}
    for line in lines:
        if line.pattern in known:
            continue
        known[line.pattern] = found = []
        word = ""
        for place, (before, after) in enumerate(itertools.pairwise(line.pattern.split("\0"))):
            words = _WORD.findall(before)
            word = words[-1] if words else word
            column = (word, place if len(line.numbers) <= _MOST_COLUMNS else -1)
            is_about_the_run = bool(_ABOUT_THE_RUN.search(before[-40:]) or _UNIT.match(after))
            found.append((numbers.setdefault(column, len(numbers)), is_about_the_run))
    listed = [entry for line in lines for entry in known[line.pattern]]
    return np.array([c for c, _ in listed], dtype=int), np.array([r for _, r in listed], dtype=bool)


def _tolerances(
    ours: list[_Line], moved: list[_Line], unit: float, floor: float
) -> tuple[Array, bool]:
    """Return how far each number may differ, and whether most of them differ from run to run."""
    own = _Numbers.of(ours)
    gaps, steps = own.gaps(_Numbers.of(moved))
    columns, is_free = _columns(ours)
    drift = np.where(steps > 0, np.maximum(gaps - 1.001 * steps, 0), gaps)
    is_gross = (drift > np.where(steps > 0, _GROSS * np.abs(own.values), 0)) & ~is_free
    sizes = np.bincount(columns)
    is_volatile = (np.bincount(columns, is_gross) > sizes / 2)[columns] | (is_gross & (steps == 0))
    counts = ~(is_free | is_volatile) & (steps > 0)
    largest = np.zeros(len(sizes))
    np.maximum.at(largest, columns[counts], drift[counts])
    usual = float(np.median(drift[counts])) if counts.any() else 0.0
    allowed = np.maximum(FACTOR * np.maximum(largest[columns], usual), floor * np.abs(own.values))
    allowed = np.maximum(allowed, FACTOR * unit * np.abs(own.values))
    allowed[is_free | is_volatile] = np.inf
    return allowed, bool(is_volatile.sum() > max(_MOST_COLUMNS, (~is_free).sum() / 4))


def _compare_numbers(
    sides: tuple[list[_Line], list[_Line], list[_Line]], unit: float, floor: float
) -> Comparison:
    ours, moved, theirs = sides
    own = _Numbers.of(ours)
    result = Comparison(compared=len(own.values))
    if not result.compared:
        return result
    allowed, is_unsteady = _tolerances(ours, moved, unit, floor)
    gaps, steps = own.gaps(_Numbers.of(theirs))
    is_judged = np.isfinite(allowed)
    allowed[is_judged & (steps == 0)] = 0.0
    wrong = gaps > allowed + 1.001 * steps
    # The last digit may change, but only about as often as a number lies that close to an edge.
    flips = (gaps > allowed) & ~wrong
    rounded = is_judged & (steps > 0)
    expected = np.minimum(allowed[rounded] / steps[rounded], 1).sum()
    if flips.any() and pdtrc(flips.sum() - 1, expected) < _RARE:
        wrong |= flips
    if (rounded & (gaps > 0)).any():
        scale = np.maximum(np.abs(own.values), 1e-30)
        worst = np.argmax(np.where(rounded, gaps / np.maximum(allowed + steps, 1e-300), 0))
        result.note_error(gaps[worst] / scale[worst], (allowed + steps)[worst] / scale[worst])
    if wrong.any():
        first = int(np.argmax(wrong))
        ends = np.cumsum([len(line.numbers) for line in ours])
        row = int(np.searchsorted(ends, first, side="right"))
        place = first - ends[row]
        result.problem = (
            f"{wrong.sum():,} of {count(len(wrong), 'number')} differ, first "
            f"{theirs[row].numbers[place]} for {ours[row].numbers[place]} in {_quoted(ours[row])}"
        )
    elif is_unsteady:
        result.doubt = bounds.UNSTEADY
    return result


def _quoted(line: _Line, start: int = 0) -> str:
    start = max(0, start - 30)
    return repr(line.text[start : start + 70])


def _first_difference(ours: _Line, theirs: _Line) -> str:
    pairs = zip(ours.pattern, theirs.pattern, strict=False)
    start = next((place for place, (a, b) in enumerate(pairs) if a != b), 0)
    return f"{_quoted(theirs, start)} stands for {_quoted(ours, start)}"


def _compare_lines(
    ours: list[_Line], moved: list[_Line], theirs: list[_Line], unit: float, floor: float
) -> Comparison:
    if len(moved) != len(ours):
        is_same = [line.text for line in ours] == [line.text for line in theirs]
        return Comparison(compared=len(ours), doubt="" if is_same else bounds.UNSTEADY)
    if len(theirs) != len(ours):
        return Comparison(problem=f"it has {count(len(theirs), 'line')}, not {len(ours):,}")
    rows = range(len(ours))
    unsteady = {row for row in rows if ours[row].pattern != moved[row].pattern}
    differing = [row for row in rows if ours[row].pattern != theirs[row].pattern]
    unexplained = [row for row in differing if row not in unsteady]
    if len(unexplained) > 2 * len(unsteady):
        row = unexplained[0]
        how = _first_difference(ours[row], theirs[row])
        return Comparison(problem=f"{len(differing):,} of {count(len(ours), 'line')} differ: {how}")
    alike = sorted(set(rows) - unsteady - set(differing))
    result = _compare_numbers(
        ([ours[r] for r in alike], [moved[r] for r in alike], [theirs[r] for r in alike]),
        unit,
        floor,
    )
    result.compared = len(alike)
    if unexplained or (differing and len(unsteady) > max(1, len(ours) / 4)):
        result.doubt = (
            f"the words of {count(len(differing), 'line')} differ, "
            f"and between two runs of the baseline those of {len(unsteady):,} do"
        )
    return result


def compare_files(texts: tuple[str, str, str], unit: float, floor: float) -> Comparison:
    """Compare the baseline's, the reference's and the candidate's text, line by line.

    A number may be off by the share `floor` of itself, or by what the reference's drift shows.
    """
    ours, moved, theirs = (_lines(text, is_a_log=False) for text in texts)
    return _compare_lines(ours, moved, theirs, unit, floor)


def _may_be_progress(pattern: str) -> bool:
    is_timed = bool(_columns([_Line("", pattern, [])])[1].any())
    return "\0" in pattern and (is_timed or bool(_PROGRESS.search(pattern)))


def _changed_progress(ours: list[_Line], theirs: list[_Line], known: Counter[str]) -> set[str]:
    """Return the patterns that report progress, where the candidate takes other steps."""
    own, other = (Counter(line.pattern for line in side) for side in (ours, theirs))
    patterns = set(filter(_may_be_progress, own))
    added = set(filter(_may_be_progress, other.keys() - known.keys()))
    # A result may come with a counter or a time. Its lines then change words, not their number.
    are_as_many = sum(own[p] for p in patterns) == sum(other[p] for p in patterns | added)
    replaced = min(len(added), len(patterns - other.keys()))
    are_results = (len(patterns) > 1 and are_as_many) or replaced > _MOST_SORTS_OF_PROGRESS
    first, other_first = ({line.pattern: line.text for line in s[::-1]} for s in (ours, theirs))

    def has_changed(pattern: str) -> bool:
        if known[pattern] != other[pattern]:
            return not are_results
        totals = [_COUNTER.findall(side[pattern]) for side in (first, other_first)]
        return all(totals) and totals[0] != totals[1]

    return set(filter(has_changed, patterns))


def compare_logs(
    texts: tuple[str, str, str], unit: float, floor: float, lines_at_start: int = 0
) -> tuple[Comparison, str]:
    """Compare printed text. Also return the first line of a sort that the candidate never prints.

    The candidate may add lines of its own, and report its progress more or less often. A line that
    comes only before the first call of a model is no result.
    """
    ours, moved, theirs = (_lines(text, is_a_log=True) for text in texts)
    own, steady, other = (Counter(line.pattern for line in side) for side in (ours, moved, theirs))
    later = {line.pattern for line in _lines(texts[0].split("\n", lines_at_start)[-1], True)}
    progress = _changed_progress([line for line in ours if line.pattern in later], theirs, own)
    kept = {pattern for pattern in later - progress if own[pattern] == steady[pattern]}
    absent = next((line for line in ours if line.pattern in kept and not other[line.pattern]), None)
    ours, moved, theirs = (
        [line for line in side if line.pattern in kept and other[line.pattern]]
        for side in (ours, moved, theirs)
    )
    result = _compare_lines(ours, moved, theirs, unit, floor)
    if sum(own[pattern] != steady[pattern] for pattern in later) > max(1, len(later) / 2):
        result.doubt = bounds.UNSTEADY
    return result, _quoted(absent) if absent else ""
