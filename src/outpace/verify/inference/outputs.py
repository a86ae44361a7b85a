"""Compares what a script writes and prints, which shows what happens after the model."""

import re

import numpy as np

from outpace.units import count
from outpace.verify.evidence import Array, unpack
from outpace.verify.inference import bounds, texts
from outpace.verify.inference.evidence import Comparison, File, Script, StoredArray

_COLUMNS = 9
_LOG = re.compile(r"(\.log|\.out|\.err|(^|[/_-])logs?\.txt)$")
_STORED_UNITS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def _counterparts(ours: Script, other: Script) -> dict[str, str]:
    """Pair the sides' files by name, or else by ending: a name may hold a date, or be an option."""
    pairs = {name: name for name in ours.files if name in other.files}
    for reduced in (lambda name: re.sub(r"\d+", "0", name), lambda name: name.rpartition(".")[2]):
        for name in sorted(ours.files.keys() - pairs.keys()):
            free = sorted(other.files.keys() - pairs.values())
            if match := next((each for each in free if reduced(each) == reduced(name)), None):
                pairs[name] = match
    return pairs


def _row_errors(ours: StoredArray, theirs: StoredArray) -> Array:
    own, other = (unpack(side.values).reshape(-1, _COLUMNS) for side in (ours, theirs))
    return np.asarray(np.linalg.norm(own[:, 1:] - other[:, 1:], axis=1) / bounds.scales(own))


def _compare_array(
    ours: StoredArray, moved: StoredArray, theirs: StoredArray, unit: float
) -> Comparison:
    result = Comparison(compared=1)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        result.problem = f"is {theirs.dtype} {theirs.shape}, not {ours.dtype} {ours.shape}"
    elif ours.digest != theirs.digest:
        if ours.digest == moved.digest:
            result.problem = "holds other values"
        else:
            result.doubt = "holds other values, as it does in two runs of the baseline"
    elif ours.values:
        unit = max(unit, _STORED_UNITS.get(ours.dtype, 0.0))
        drift = _row_errors(ours, moved) if ours.shape == moved.shape else np.ones(1)
        errors = _row_errors(ours, theirs)
        allowed = bounds.allowed(drift, unit)
        result.note_error(float(errors.max()), allowed)
        if bounds.is_unsteady(drift, unit):
            result.doubt = f"cannot be compared: {bounds.UNSTEADY}"
        elif len(wrong := np.flatnonzero(errors > allowed)):
            result.problem = (
                f"differs in {len(wrong):,} of {count(len(errors), 'part')}, from row "
                f"{wrong[0] * (ours.shape or [1])[0] // len(errors) + 1:,} on, "
                f"by up to {errors.max():.1e} (allowed {allowed:.1e})"
            )
    return result


def _add(total: Comparison, part: Comparison, subject: str) -> None:
    if part.allowed:
        total.note_error(part.error, part.allowed)
    total.problem = total.problem or (part.problem and f"{subject} {part.problem}")
    total.doubt = total.doubt or (part.doubt and f"{subject} {part.doubt}")


def _compare_file(
    name: str, sides: tuple[File, File, File], unit: float, floor: float
) -> Comparison:
    ours, moved, theirs = sides
    result = Comparison()
    if ours.digest == theirs.digest:
        return result
    if ours.text is None or moved.text is None or theirs.text is None:
        result.doubt = f"{name} has other bytes, and Outpace cannot read its format"
        return result
    if lost := sorted(ours.arrays.keys() - theirs.arrays.keys()):
        result.problem = f"{name} lacks the array {lost[0]}".rstrip()
        return result
    for key, array in ours.arrays.items():
        found = _compare_array(array, moved.arrays.get(key, array), theirs.arrays[key], unit)
        _add(result, found, f"{name} {key}".rstrip())
    all_three = (ours.text, moved.text, theirs.text)
    if _LOG.search(name):
        found, absent = texts.compare_logs(all_three, unit, floor)
        if absent and name.endswith(".out"):  # a log, or predictions
            found.doubt = f"the line {absent} is missing"
        _add(result, found, f"in {name},")
    else:
        _add(result, texts.compare_files(all_three, unit, floor), f"in {name},")
    if ours.is_truncated:
        result.doubt = result.doubt or f"{name} is so large that only its start was compared"
    return result


def compare_files(
    baseline: Script, reference: Script, candidate: Script, unit: float, floor: float
) -> Comparison:
    """Check that the candidate writes each of the baseline's files. It may write more."""
    steady = _counterparts(baseline, reference)
    found = _counterparts(baseline, candidate)
    result = Comparison(compared=len(steady))
    for name, moved in steady.items():
        if name not in found:
            result.problem = result.problem or f"{name} is not written"
            continue
        sides = baseline.files[name], reference.files[moved], candidate.files[found[name]]
        part = _compare_file(name, sides, unit, floor)
        result.problem = result.problem or part.problem
        result.doubt = result.doubt or part.doubt
        if part.allowed:
            result.note_error(part.error, part.allowed)
    return result


def compare_printed(
    baseline: Script, reference: Script, candidate: Script, unit: float, floor: float
) -> Comparison:
    """Compare standard output. Where there are files too, those are the result, so lines may go."""
    all_three = (baseline.printed, reference.printed, candidate.printed)
    result, absent = texts.compare_logs(all_three, unit, floor, baseline.printed_at_start)
    if absent and all(map(_LOG.search, baseline.files)):
        result.problem = result.problem or f"it never prints {absent}"
    elif absent:
        result.remark = f"it never prints {absent}, which was not taken for a result"
    return result
