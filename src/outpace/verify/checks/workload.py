"""Is it the same work, on the same data, with the same model?"""

from collections import Counter

import numpy as np

from outpace.units import count
from outpace.verify.case import Case, Runs, Terms
from outpace.verify.checks import finalist
from outpace.verify.evidence import Array, Audit, Parameter, Rank, Row, unpack
from outpace.verify.tolerance import FACTOR
from outpace.verify.verdict import Finding

_UNSEEN = "no samples were seen: the job passes no tensor to a torch module"
_Rows = Counter[tuple[str, int]]


def work(case: Case) -> Finding:
    runs = case.compared
    ours, theirs = ([_samples(side, i) for i in range(runs.length)] for side in (runs.baseline, runs.candidate))
    if not any(ours):
        return Finding("unchecked", _UNSEEN)
    for number, (expected, found) in enumerate(zip(ours, theirs, strict=True), 1):
        if expected != found:
            return Finding(
                "fail", f"update {number} has {count(found, 'sample')}, and the baseline's has {expected:,}", number
            )
    for stream, noun in (("labels", "label token"), ("inputs", "token")):
        for number, sides in enumerate(_aligned(runs, stream), 1):
            expected, found = (sum(length * times for (_, length), times in rows.items()) for rows in sides)
            if expected != found:
                return Finding(
                    "fail", f"update {number} has {count(found, noun)}, and the baseline's has {expected:,}", number
                )
    if skipped := finalist.fewer_saves(case):
        return Finding("fail", skipped)
    return Finding("pass", f"each update has as many samples and tokens ({count(sum(ours), 'input row')} in all)")


def data(case: Case) -> Finding:
    runs = case.compared
    if not any(_samples(runs.baseline, index) for index in range(runs.length)):
        return Finding("unchecked", _UNSEEN)
    fixed = ", once both sides are given the same random draws" if runs.fixed_random else ""
    differences = [found for found in (_other_rows(runs), _other_values(runs)) if found]
    if differences:
        number, what = min(differences)
        return Finding("fail", f"different data from update {number} on: {what}", number)
    return Finding("pass", "each update has the same samples, however they are batched, padded or ordered" + fixed)


def _samples(audit: Audit, index: int) -> int:
    return sum(batch.samples for batch in audit.batches(index))


def _aligned(runs: Runs, stream: str) -> list[tuple[_Rows, _Rows]]:
    """Both sides' rows for each update, without whichever trailing value turns out to be padding."""
    sides = [
        [[row for batch in audit.batches(i) for row in getattr(batch, stream)] for i in range(runs.length)]
        for audit in (runs.baseline, runs.candidate)
    ]
    if stream == "labels" and not all(any(side) for side in sides):
        return []  # one side computes its loss outside the model, where `loss` and `gradients` see it
    tails = Counter(r.last_value for side in sides for rows in side for r in rows if r.length > r.stripped_length + 1)
    readings = [
        [(_counted(ours, pad), _counted(theirs, pad)) for ours, theirs in zip(*sides, strict=True)]
        for pad in [None, *(value for value, _ in tails.most_common(2))]
    ]
    return max(readings, key=lambda reading: sum((ours & theirs).total() for ours, theirs in reading))


def _counted(rows: list[Row], pad: int | None) -> _Rows:
    return Counter((r.stripped_digest, r.stripped_length) if r.last_value == pad else r[:2] for r in rows)


def _other_rows(runs: Runs) -> tuple[int, str] | None:
    found = [
        (number, f"{max((ours - theirs).total(), (theirs - ours).total())} of {ours.total()} {noun} differ")
        for stream, noun in (("inputs", "samples"), ("labels", "rows of labels"))
        for number, (ours, theirs) in enumerate(_aligned(runs, stream), 1)
        if ours != theirs
    ]
    return min(found, key=lambda entry: entry[0], default=None)


def _other_values(runs: Runs) -> tuple[int, str] | None:
    def values(audit: Audit, index: int) -> Array:
        rows = [row for batch in audit.batches(index) for row in batch.values]
        return np.sort(np.reshape(rows, (-1, 3)), axis=0)

    unit, drift = runs.unit, 0.0
    for index in range(runs.length):
        ours, perturbed, theirs = (values(a, index) for a in (runs.baseline, runs.perturbed, runs.candidate))
        if ours.shape != theirs.shape:
            return index + 1, f"{count(len(theirs), 'sample')} against {len(ours)}"
        if ours.size:
            # Inputs that a model made, such as a generator's images, drift as its weights do.
            scale = ours[:, 0].max()
            drift = max(drift, np.abs(ours - perturbed).max()) if ours.shape == perturbed.shape else drift
            allowed = FACTOR * max(unit * scale, drift if index else min(drift, 100 * unit * scale))
            if not np.abs(ours - theirs).max() <= allowed:
                return index + 1, "the samples have other values"
    return None


def model(case: Case) -> Finding:
    ours, theirs = case.real.baseline.ranks[0], case.real.candidate.ranks[0]
    for name in [*ours.parameters, *theirs.parameters]:
        expected, found = (_summary(rank.parameters.get(name)) for rank in (ours, theirs))
        if expected != found:
            return Finding("fail", f"{name} is {found}, and in the baseline {expected}")
    rates = [sorted(set(rank.dropout.values())) for rank in (ours, theirs)]
    for name in ours.dropout.keys() & theirs.dropout.keys():
        if ours.dropout[name] != theirs.dropout[name]:
            return Finding("fail", f"the rate {name} is {theirs.dropout[name]:g}, not {ours.dropout[name]:g}")
    if ours.random_forward and not theirs.random_forward:
        return Finding("fail", "the forward pass no longer draws random numbers: dropout is off")
    states = [len({update.random_state for update in rank.updates[: case.real.length]}) for rank in (ours, theirs)]
    if ours.random_forward and states[1] < states[0] == case.real.length:
        return Finding("fail", "updates start from the same random state, so dropout repeats its masks")
    if all(rates) and rates[0] != rates[1]:
        return Finding("fail", f"the dropout rates are {rates[1]}, not {rates[0]}")
    unit = case.real.unit
    before, after = _initial(ours), _initial(theirs)
    for name, weights in before.items():
        if name not in after:
            return Finding("fail", f"{name} is not given to the optimizer")
        if not np.linalg.norm(weights - after[name]) <= FACTOR * unit * weights[0]:
            return Finding("fail", f"{name} starts from other weights")
    tensors = count(len(ours.parameters), "parameter tensor")
    return Finding("pass", f"shapes, training and first values agree, over {tensors}")


def _summary(parameter: Parameter | None) -> str:
    if parameter is None:
        return "absent"
    return f"{'trainable' if parameter.trainable else 'frozen'} with shape {parameter.shape}"


def _initial(rank: Rank) -> dict[str, Array]:
    return {name: unpack(packed) for update in rank.updates for name, packed in update.initial.items()}


def locked_files(case: Case) -> Finding:
    return untouched(case.terms)


def untouched(terms: Terms) -> Finding:
    if terms.changed_locked_files:
        return Finding("fail", f"the change touches {', '.join(terms.changed_locked_files)}")
    return Finding("pass", "no locked file is changed")
