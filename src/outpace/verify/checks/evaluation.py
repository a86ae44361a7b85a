"""Checks that both sides evaluate at the same times, with the same outputs and printed results."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from outpace.units import count
from outpace.verify import tolerance
from outpace.verify.case import Case, Runs
from outpace.verify.checks import finalist, numerics
from outpace.verify.evidence import Array, Audit, Batch, Evaluation, unpack
from outpace.verify.tolerance import FACTOR
from outpace.verify.verdict import CheckResult

_CONTINUOUS = re.compile(r"loss|ppl|perplexity|bp[cb]|nll|mse|mae|psnr")
_FLIPPED_SAMPLES = 2
_Sides = tuple[list[Batch], list[Batch], list[Batch]]
"""Every rank's batch of one update: the baseline's, the perturbed baseline's, the candidate's."""


@dataclass(frozen=True)
class _Compared:
    """One value of an evaluation on both sides."""

    is_wrong: bool
    detail: str


def evaluation(case: Case) -> CheckResult:
    if case.rules < 3:
        return finalist.evaluation_by_call(case)
    if changed := finalist.other_schedule(case.real, "evaluation"):
        return CheckResult("fail", f"evaluation runs at other times: {changed}")
    runs = case.compared
    ours, theirs = (_samples(audit.all_batches()) for audit in (runs.baseline, runs.candidate))
    if runs.baseline.length != runs.candidate.length:
        return CheckResult("unchecked", "the runs differ in length", required=False)
    if not _evaluates(runs.baseline):
        unseen = "no evaluation ran in the audited updates, and none was brought forward"
        details = "the job does not evaluate", unseen
        return finalist.without_the_event(
            case, "evaluation", case.terms.touches_evaluation, details
        )
    if theirs < ours:
        fewer = f"the candidate evaluates {count(theirs, 'sample')}, and the baseline {ours:,}"
        return CheckResult("fail", fewer)
    if changed := finalist.other_periods(runs, "evaluation"):
        return CheckResult("fail", f"evaluation runs at other times: {changed}")
    compared = 0
    for number, value in _values(runs, case.real.baseline.ranks[0].random_forward):
        if value.is_wrong:
            when = f"before update {number}" if number <= runs.length else "after the last update"
            return CheckResult("fail", f"{when}, {value.detail}{runs.conditions}", number)
        compared += 1
    if not compared and ours:
        detail = "cannot compare: the sides evaluate other samples, or in batches with one output"
        return CheckResult("unchecked", detail, required=case.terms.touches_evaluation)
    return CheckResult("pass", f"both evaluate {count(ours, 'sample')}, with the same results")


def _evaluates(audit: Audit) -> bool:
    return any(batch.evaluated for batch in audit.all_batches())


def _samples(batches: list[Batch]) -> int:
    """Return how many samples were evaluated, without those whose training pass could be reused."""
    return sum(batch.evaluated - batch.evaluated_again for batch in batches)


def _values(runs: Runs, has_dropout: bool) -> Iterator[tuple[int, _Compared]]:
    """Yield each value that can be compared, with the number of the update that follows it."""
    drift = tolerance.whole_drift(runs)
    is_bitwise = numerics.is_bitwise(runs)
    is_rebatched = _passes(runs.baseline) != _passes(runs.candidate)
    ours, moved, theirs = (
        audit.batches_by_update() for audit in (runs.baseline, runs.perturbed, runs.candidate)
    )
    for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        if not any(batch.evaluated for batch in mine):
            continue
        if _samples(mine) and not any(batch.evaluated for batch in other):
            yield index + 1, _Compared(True, "only the baseline evaluates")
        sides = mine, moved[index] if index < len(moved) else [], other
        share = float(drift[min(index, len(drift) - 1)])
        if _shapes(mine) == _shapes(other):
            found = list(_by_call(sides, share, has_dropout))
            is_alike = not any(call.generated for call in _calls(mine))
        else:
            found = list(_by_sample(sides, share))
            is_alike = not any(call.generated or call.draws for call in _calls(mine))
        if is_alike:
            found += _printed(sides, share, is_bitwise, is_rebatched)
        yield from ((index + 1, value) for value in found)


def _passes(audit: Audit) -> int:
    return sum(batch.calls for batch in audit.all_batches())


def _calls(batches: list[Batch]) -> list[Evaluation]:
    return [call for batch in batches for call in batch.evaluations]


def _shapes(batches: list[Batch]) -> list[list[int]]:
    return [call.shape for call in _calls(batches)]


def _departs(ours: Array, moved: Array, theirs: Array, share: float) -> bool:
    allowed = FACTOR * max(share * np.linalg.norm(ours), np.linalg.norm(moved - ours))
    return tolerance.exceeds(float(np.linalg.norm(theirs - ours)), float(allowed))


def _by_call(sides: _Sides, share: float, has_dropout: bool) -> Iterator[_Compared]:
    ours, moved, theirs = map(_calls, sides)
    moved = moved if _shapes(sides[1]) == _shapes(sides[0]) else ours
    for call, perturbed, again in zip(ours, moved, theirs, strict=True):
        if again.training_mode and not call.training_mode and has_dropout:
            yield _Compared(True, "the candidate evaluates in training mode, with dropout on")
        # Once rounding has changed a generated token, the later calls have nothing in common.
        if call.generated and call.inputs != again.inputs:
            continue
        perturbed = call if call.generated and call.inputs != perturbed.inputs else perturbed
        before, rounded, after = (unpack(each.output) for each in (call, perturbed, again))
        yield _Compared(
            _departs(before[1:], rounded[1:], after[1:], share),
            f"evaluation gives {after[0]:.6g}, not {before[0]:.6g}",
        )


def _by_sample(sides: _Sides, share: float) -> Iterator[_Compared]:
    """Compare the outputs for the samples that both sides evaluate equally often."""
    ours, moved, theirs = map(_outputs, sides)
    shared = [key for key in ours if key in theirs and ours[key][0] == theirs[key][0]]
    if not shared:
        return
    before, rounded, after = (
        np.array([side.get(key, ours[key])[1:] for key in shared]) for side in (ours, moved, theirs)
    )
    is_wrong = _departs(before, rounded, after, share)
    # Agreement on a part shows little, unless the probe recorded only a part.
    is_partial = any(len(b.evaluated_samples) < b.evaluated for b in (*sides[0], *sides[2]))
    if is_wrong or is_partial or len(shared) == len(ours):
        samples = count(len(shared), "evaluated sample")
        yield _Compared(is_wrong, f"the model gives other outputs for {samples}")


def _outputs(batches: list[Batch]) -> dict[str, Array]:
    """Return for each distinct sample how often it was evaluated, then its outputs' sum."""
    found: dict[str, Array] = {}
    for batch in batches:
        for key, *fingerprint in batch.evaluated_samples:
            found[key] = found.get(key, 0.0) + np.array([1.0, *fingerprint])
    return found


def _printed(
    sides: _Sides, share: float, is_bitwise: bool, is_rebatched: bool
) -> Iterator[_Compared]:
    """Compare the results that both sides print after as many samples."""
    ours, moved, theirs = (
        {(found.name, found.after_samples): found.text for b in side[:1] for found in b.results}
        for side in sides
    )
    for key in [key for key in ours if key in theirs]:
        name, samples = key
        before, rounded, after = (float(side.get(key, ours[key])) for side in (ours, moved, theirs))
        # With no split named, it may be the latest micro-batch's.
        if not math.isfinite(before) or (is_rebatched and name in ("loss", "acc", "accuracy")):
            continue
        # A perplexity magnifies its loss's error.
        allowed = FACTOR * share * abs(before) * math.log(math.e + abs(before))
        allowed = max(allowed, FACTOR * abs(rounded - before))
        allowed += 1.01 * max(_last_digit(ours[key]), _last_digit(theirs[key]))
        if not is_bitwise and not _CONTINUOUS.search(name):  # rounding may flip a prediction
            allowed += _FLIPPED_SAMPLES / samples * (100 if abs(before) > 1 else 1)
        yield _Compared(
            tolerance.exceeds(abs(after - before), allowed),
            f"the job prints a {name} of {theirs[key]}, not {ours[key]}",
        )


def _last_digit(number: str) -> float:
    exponent = Decimal(number).as_tuple().exponent
    return 10.0**exponent if isinstance(exponent, int) else 0.0
