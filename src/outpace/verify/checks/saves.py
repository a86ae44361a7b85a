"""Checks that both sides save files with the same keys, shapes and values."""

import numpy as np

from outpace.units import count
from outpace.verify import precision, tolerance
from outpace.verify.case import Case, Runs
from outpace.verify.checks import finalist
from outpace.verify.evidence import Audit, Contents, Save, SavedTensor, unpack
from outpace.verify.tolerance import FACTOR
from outpace.verify.verdict import CheckResult, within

_NOT_COMPUTED = 100
"""A tensor that differs between two baselines by this many times their drift holds times, say."""


def saves(case: Case) -> CheckResult:
    if changed := finalist.other_schedule(case.real, "saving"):
        return CheckResult("fail", f"checkpoints are saved at other times: {changed}")
    runs = case.compared
    ours, moved, theirs = map(_saves, (runs.baseline, runs.perturbed, runs.candidate))
    if runs.baseline.length != runs.candidate.length:
        return CheckResult("unchecked", "the runs differ in length", required=False)
    if not ours:
        unseen = "nothing was saved in the audited updates, and no save was brought forward"
        details = "the job saves no tensors", unseen
        return finalist.without_the_event(case, "saving", case.terms.touches_checkpoints, details)
    if changed := finalist.other_periods(runs, "saving"):
        return CheckResult("fail", f"checkpoints are saved at other times: {changed}")
    ours = [save for save in ours if not _may_be_left_out(save, theirs, runs)]
    expected, found = (sum(save.values for _, save in side) for side in (ours, theirs))
    # A checkpoint's small buffers and counters vary with the kernels in use.
    if found < 0.99 * expected:
        fewer = f"the candidate saves {count(found, 'value')}, and the baseline {expected:,}"
        return CheckResult("fail", fewer)
    drift = tolerance.whole_drift(runs)
    any_format = within("precision", case.terms.allow)
    described = [(number, save, save.contents) for number, save in ours if save.contents]
    for number, save, contents in described:
        rounded = next((s.contents for n, s in moved if (n, s.path) == (number, save.path)), None)
        share = float(drift[min(number, len(drift)) - 1])
        # A save that is handed to a thread may come later.
        others = _likeliest_first(number, save, theirs)
        differences = (
            _other_form(contents, other, any_format)
            or _other_values(contents, rounded or contents, other, share)
            for other in others
        )
        first = next(differences, None if _is_sharded(theirs) else "is not saved")
        if first and all(differences):
            return CheckResult("fail", f"{_file(save)} {first}{runs.conditions}", number)
    if not described or _is_sharded(theirs):
        return CheckResult("pass", f"both save {count(expected, 'value')}, in shards")
    files = count(len(described), "file")
    return CheckResult("pass", f"both save {files} with the same keys, shapes and values")


def _saves(audit: Audit) -> list[tuple[int, Save]]:
    """Return each save with the number of the update that follows it."""
    return [
        (number, save)
        for number, batches in enumerate(audit.batches_by_update(), 1)
        for batch in batches
        for save in batch.saves
    ]


def _file(save: Save) -> str:
    return save.path.rpartition("/")[2]


def _is_sharded(saved: list[tuple[int, Save]]) -> bool:
    return bool(saved) and not any(save.contents for _, save in saved)


def _may_be_left_out(saved: tuple[int, Save], theirs: list[tuple[int, Save]], runs: Runs) -> bool:
    """Return whether 16-bit rounding may have decided that this was no best checkpoint."""
    number, save = saved
    numbers = [other_number for other_number, other in theirs if other.path == save.path]
    follows_evaluation = any(b.evaluated for b in runs.baseline.batches_by_update()[number - 1])
    is_coarse = runs.unit > precision.FULL_PRECISION and runs.steered
    return is_coarse and follows_evaluation and bool(numbers) and number not in numbers


def _likeliest_first(number: int, save: Save, theirs: list[tuple[int, Save]]) -> list[Contents]:
    """Return the candidate's files of the same name or, if it has none, all of its files."""
    named = [other for other in theirs if _file(other[1]) == _file(save)] or theirs
    named = sorted(named, key=lambda o: (abs(o[0] - number), abs(o[1].values - save.values)))
    return [other.contents for _, other in named if other.contents]


def _other_form(ours: Contents, theirs: Contents, any_format: bool) -> str | None:
    # A new key beside the old ones breaks a strict `load_state_dict`.
    holders = {key.rpartition("/")[0] for key in ours.tensors}
    added = [k for k in theirs.tensors if k not in ours.tensors and k.rpartition("/")[0] in holders]
    missing = [key for key in ours.tensors if key not in theirs.tensors]
    missing += [key for key in ours.keys if key not in theirs.keys]
    if missing:
        return f"lacks the key {missing[0]}" + (f", and has {added[0]}" if added else "")
    if added:
        return f"has the new key {added[0]}"
    for key, tensor in ours.tensors.items():
        other = theirs.tensors[key]
        if tensor.shape != other.shape:
            return f"holds {_named(key)} with shape {other.shape}, not {tensor.shape}"
        if tensor.dtype != other.dtype and not any_format:
            return f"holds {_named(key)} as {other.dtype}, not {tensor.dtype}"
    return None


def _other_values(ours: Contents, moved: Contents, theirs: Contents, share: float) -> str | None:
    for key, tensor in ours.tensors.items():
        if _departs(tensor, moved.tensors.get(key, tensor), theirs.tensors[key], share):
            return f"holds other values for {_named(key)}"
    return None


def _departs(ours: SavedTensor, moved: SavedTensor, theirs: SavedTensor, share: float) -> bool:
    if not (ours.values and moved.values and theirs.values) or ours.values == theirs.values:
        return False
    before, rounded, after = (unpack(each) for each in (ours.values, moved.values, theirs.values))
    measured = float(np.linalg.norm(rounded - before))
    if measured > _NOT_COMPUTED * share * before[0]:
        return False
    stored = max(precision.UNITS.get(tensor.dtype, 0.0) for tensor in (ours, theirs))
    allowed = FACTOR * max(measured, max(share, stored) * before[0])
    return tolerance.exceeds(float(np.linalg.norm(after - before)), allowed)


def _named(key: str) -> str:
    return key or "its tensor"
