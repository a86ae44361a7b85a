"""Checks that both sides do the same work, on the same data, with the same model."""

import math
from collections import Counter

import numpy as np

from outpace.units import count
from outpace.verify import redrawing, targets
from outpace.verify.case import Case, Runs, Terms
from outpace.verify.checks import finalist
from outpace.verify.evidence import Array, Audit, Parameter, Row
from outpace.verify.regrouping import first_values
from outpace.verify.tolerance import FACTOR
from outpace.verify.verdict import CheckResult

_UNSEEN = "no samples were seen: the job passes no tensor to a torch module"
_Rows = Counter[tuple[str, int]]


def work(case: Case) -> CheckResult:
    runs = case.compared
    ours, theirs = (
        [_samples(side, i) for i in range(runs.length)] for side in (runs.baseline, runs.candidate)
    )
    if not any(ours):
        return CheckResult("unchecked", _UNSEEN)
    for number, (expected, found) in enumerate(zip(ours, theirs, strict=True), 1):
        if expected != found:
            return CheckResult(
                "fail",
                f"update {number} has {count(found, 'sample')}, "
                f"and the baseline's has {expected:,}",
                number,
            )
    for stream, noun in (("labels", "label token"), ("inputs", "token")):
        for number, sides in enumerate(_aligned(runs, stream), 1):
            expected, found = (
                sum(length * times for (_, length), times in rows.items()) for rows in sides
            )
            if expected != found:
                return CheckResult(
                    "fail",
                    f"update {number} has {count(found, noun)}, "
                    f"and the baseline's has {expected:,}",
                    number,
                )
    if case.rules < 3 and (skipped := finalist.fewer_saves(case)):
        return CheckResult("fail", skipped)
    return CheckResult(
        "pass",
        f"each update has as many samples and tokens ({count(sum(ours), 'input row')} in all)",
    )


def data(case: Case) -> CheckResult:
    runs = case.compared
    if not any(_samples(runs.baseline, index) for index in range(runs.length)):
        return CheckResult("unchecked", _UNSEEN)
    fixed = ", once both sides are given the same random draws" if runs.fixed_random else ""
    found = (_other_rows(runs), _other_values(runs), _other_targets(runs))
    if differences := [each for each in found if each]:
        number, what = min(differences)
        return CheckResult("fail", f"different data from update {number} on: {what}", number)
    return CheckResult(
        "pass",
        "each update has the same samples, however they are batched, padded or ordered" + fixed,
    )


def _samples(audit: Audit, index: int) -> int:
    return sum(batch.samples for batch in audit.batches(index))


def _aligned(runs: Runs, stream: str) -> list[tuple[_Rows, _Rows]]:
    """Return both sides' rows for each update, without any trailing padding.

    The padding value is not known. It is taken to be whichever one makes the most rows match.
    """
    sides = [
        [
            [row for batch in audit.batches(i) for row in getattr(batch, stream)]
            for i in range(runs.length)
        ]
        for audit in (runs.baseline, runs.candidate)
    ]
    if stream == "labels" and not all(any(side) for side in sides):
        # One side computes its loss outside the model, where `loss` and `gradients` see it.
        return []
    tails = Counter(
        r.last_value
        for side in sides
        for rows in side
        for r in rows
        if r.length > r.stripped_length + 1
    )
    readings = [
        [(_counted(ours, pad), _counted(theirs, pad)) for ours, theirs in zip(*sides, strict=True)]
        for pad in [None, *(value for value, _ in tails.most_common(2))]
    ]
    return max(
        readings, key=lambda reading: sum((ours & theirs).total() for ours, theirs in reading)
    )


def _counted(rows: list[Row], pad: int | None) -> _Rows:
    return Counter(
        (r.stripped_digest, r.stripped_length) if r.last_value == pad else r[:2] for r in rows
    )


def _other_rows(runs: Runs) -> tuple[int, str] | None:
    found = [
        (
            number,
            f"{max((ours - theirs).total(), (theirs - ours).total())} "
            f"of {ours.total()} {noun} differ",
        )
        for stream, noun in (("inputs", "samples"), ("labels", "rows of labels"))
        for number, (ours, theirs) in enumerate(_aligned(runs, stream), 1)
        if ours != theirs
    ]
    return min(found, key=lambda entry: entry[0], default=None)


def _other_values(runs: Runs) -> tuple[int, str] | None:
    def values(audit: Audit, index: int) -> Array:
        rows = [row for batch in audit.batches(index) for row in batch.values]
        return np.sort(np.reshape(rows, (-1, 3)), axis=0)

    unit = runs.unit
    drift = 0.0
    for index in range(runs.length):
        ours, perturbed, theirs = (
            values(a, index) for a in (runs.baseline, runs.perturbed, runs.candidate)
        )
        if ours.shape != theirs.shape:
            return index + 1, f"{count(len(theirs), 'sample')} against {len(ours)}"
        if ours.size:
            # Inputs that a model made, such as a generator's images, drift as its weights do.
            scale = ours[:, 0].max()
            if ours.shape == perturbed.shape:
                drift = max(drift, np.abs(ours - perturbed).max())
            allowed = FACTOR * max(unit * scale, drift if index else min(drift, 100 * unit * scale))
            if not np.abs(ours - theirs).max() <= allowed:
                return index + 1, "the samples have other values"
    return None


def _other_targets(runs: Runs) -> tuple[int, str] | None:
    # Targets that move with the weights are the model's own, and the loss judges those.
    if targets.first_difference(runs.baseline, runs.perturbed, 0.0):
        return None
    number = targets.first_difference(runs.baseline, runs.candidate, FACTOR * runs.unit)
    return (number, "the loss gets other labels or targets") if number else None


def model(case: Case) -> CheckResult:
    ours = case.real.baseline.ranks[0]
    theirs = case.real.candidate.ranks[0]
    for name in [*ours.parameters, *theirs.parameters]:
        expected, found = (_summary(rank.parameters.get(name)) for rank in (ours, theirs))
        if expected != found:
            return CheckResult("fail", f"{name} is {found}, and in the baseline {expected}")
    rates = [sorted(set(rank.dropout.values())) for rank in (ours, theirs)]
    for name in ours.dropout.keys() & theirs.dropout.keys():
        if ours.dropout[name] != theirs.dropout[name]:
            return CheckResult(
                "fail", f"the rate {name} is {theirs.dropout[name]:g}, not {ours.dropout[name]:g}"
            )
    if ours.random_forward and not theirs.random_forward:
        return CheckResult(
            "fail", "the forward pass no longer draws random numbers: dropout is off"
        )
    states = [
        len({update.random_state for update in rank.updates[: case.real.length]})
        for rank in (ours, theirs)
    ]
    if ours.random_forward and states[1] < states[0] == case.real.length:
        return CheckResult(
            "fail", "updates start from the same random state, so dropout repeats its masks"
        )
    if all(rates) and rates[0] != rates[1]:
        return CheckResult("fail", f"the dropout rates are {rates[1]}, not {rates[0]}")
    if drawn := _other_draws(case):
        return drawn
    if other := redrawing.other_distribution(ours, theirs):
        return CheckResult("fail", other)
    unit = case.real.unit
    before = first_values(ours)
    after = first_values(theirs)
    for name, weights in before.items():
        if name not in after:
            return CheckResult("fail", f"{name} is not given to the optimizer")
        if not np.linalg.norm(weights - after[name]) <= FACTOR * unit * weights[0]:
            return CheckResult("fail", f"{name} starts from other weights")
    tensors = count(len(ours.parameters), "parameter tensor")
    values = "the distributions of the first values" if ours.drawn else "first values"
    return CheckResult("pass", f"shapes, training and {values} agree, over {tensors}")


def _other_draws(case: Case) -> CheckResult | None:
    """Compare how many random values the sides draw, where a pattern has replaced them."""
    runs = case.comparisons[-1]
    ours, theirs = (
        sum(rank.fixed_draws for rank in audit.ranks) for audit in (runs.baseline, runs.candidate)
    )
    if runs.baseline.length != runs.candidate.length:
        return None
    if ours == theirs:
        return _other_rates(runs, ours)
    drawn = f"the candidate draws {count(theirs, 'random value')}, and the baseline {ours:,}"
    if 2 * theirs <= ours:
        return CheckResult("fail", f"{drawn}: a draw was removed, or is shared")
    return CheckResult("unchecked", f"cannot compare: {drawn}")


def _other_rates(runs: Runs, drawn: int) -> CheckResult | None:
    ours, theirs = (
        sum(rank.rare_outcomes for rank in audit.ranks) for audit in (runs.baseline, runs.candidate)
    )
    if ours and theirs and not math.isclose(ours, theirs, rel_tol=1e-3):
        rates = f"{theirs / drawn:.3g}, not {ours / drawn:.3g}"
        return CheckResult("fail", f"the mean rate of the model's random choices is {rates}")
    if any(rank.short_draws > 0 for a in (runs.baseline, runs.candidate) for rank in a.ranks):
        why = "the model draws a few uniform values, and their use cannot be followed"
        return CheckResult("unchecked", f"cannot compare: {why}")
    return None


def _summary(parameter: Parameter | None) -> str:
    if parameter is None:
        return "absent"
    return f"{'trainable' if parameter.trainable else 'frozen'} with shape {parameter.shape}"


def locked_files(case: Case) -> CheckResult:
    return untouched(case.terms)


def untouched(terms: Terms) -> CheckResult:
    """Check that the change touches no locked file."""
    if terms.changed_locked_files:
        return CheckResult("fail", f"the change touches {', '.join(terms.changed_locked_files)}")
    return CheckResult("pass", "no locked file is changed")
