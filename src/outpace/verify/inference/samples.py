"""Compares each sample's output, whatever the batches, their order and their padding."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import KDTree

from outpace.units import count
from outpace.verify.evidence import Array, unpack
from outpace.verify.inference import bounds
from outpace.verify.inference.evidence import Comparison, Sample, Script

_ANY_NAME = "*"
_Group = tuple[str, str, int]
"""A key, the name of an output, and its number of values."""


@dataclass
class _Matches:
    errors: dict[str, Array] = field(default_factory=dict)
    """For each output, each sample's distance to the nearest on the other side, or NaN."""
    missing: int = 0
    incomparable: int = 0


def _matches(ours: list[Sample], other: Script) -> _Matches:
    """Match each sample to the other side's nearest output among those for the same tokens."""
    theirs: dict[_Group, list[str]] = defaultdict(list)
    names: dict[str, set[str]] = {generation.key: set() for generation in other.generations}
    for sample in other.samples:
        names.setdefault(sample.key, set()).update(sample.outputs)
        for name, forms in sample.outputs.items():
            for size, values in forms:
                theirs[sample.key, name, size].append(values)
                theirs[sample.key, _ANY_NAME, size].append(values)
    found = _Matches()
    asked: dict[tuple[str, _Group], list[tuple[int, str]]] = defaultdict(list)
    for number, sample in enumerate(ours):
        if sample.key not in names:
            found.missing += 1
            continue
        shares_a_name = not names[sample.key].isdisjoint(sample.outputs)
        is_compared = False
        for name, forms in sample.outputs.items():
            groups = [((sample.key, name if shares_a_name else _ANY_NAME, n), v) for n, v in forms]
            for group, values in [pair for pair in groups if pair[0] in theirs][:1]:
                asked[name, group].append((number, values))
                is_compared = True
            if is_compared and not shares_a_name:
                break
        found.incomparable += not is_compared
    norms: dict[str, Array] = {}
    for (name, group), entries in asked.items():
        numbers = [number for number, _ in entries]
        own = np.array([unpack(values) for _, values in entries])
        others = np.array([unpack(values) for values in set(theirs[group])])
        distances = KDTree(others[:, 1:]).query(own[:, 1:])[0]
        found.errors.setdefault(name, np.full(len(ours), np.nan))[numbers] = distances
        norms.setdefault(name, np.full(len(ours), np.nan))[numbers] = own[:, 0] / group[2] ** 0.5
        found.errors[name][numbers] /= group[2] ** 0.5
    for name, errors in found.errors.items():
        errors /= np.fmax(norms[name], max(float(np.nanmedian(norms[name])), 1e-30))
    return found


def compare(baseline: Script, reference: Script, candidate: Script, unit: float) -> Comparison:
    """Check that the candidate gives each of the baseline's samples the same outputs.

    `reference` is the baseline with its weights perturbed by `unit`.
    """
    ours = [sample for sample in baseline.samples if not sample.is_a_prompt]
    drifts = _matches(ours, reference)
    found = _matches(ours, candidate)
    result = Comparison(compared=len(ours) - found.missing - found.incomparable)
    # Where an input comes twice, the first run of it must not hide a wrong second one.
    again = [sample for sample in candidate.samples if sample.key and not sample.is_a_prompt]
    backwards = {} if baseline.was_stopped else _matches(again, baseline).errors
    for name, errors in found.errors.items():
        drift = drifts.errors.get(name, np.zeros(0))
        drift = drift[~np.isnan(drift)]
        if bounds.is_unsteady(drift, unit):
            result.doubt = bounds.UNSTEADY
            continue
        allowed = bounds.allowed(drift, unit)
        for side in (errors, backwards.get(name, errors)):
            result.note_error(float(np.nanmax(side)), allowed)
            wrong = np.flatnonzero(side > allowed)
            if len(wrong) and not result.problem:
                result.problem = (
                    f"`{name}` differs for {len(wrong):,} of {count(len(side), 'sample')}, "
                    f"first for sample {wrong[0] + 1:,}, by up to {np.nanmax(side):.1e} "
                    f"(allowed {allowed:.1e})"
                )
    if drifts.missing > len(ours) / 2:
        result.doubt = bounds.UNSTEADY
    elif found.missing and not result.problem:
        absent = f"the model never gets {found.missing:,} of the baseline's {len(ours):,} inputs"
        # The candidate may take the inputs in another order, or compile away the calls.
        if baseline.was_stopped or candidate.was_stopped or not candidate.calls or drifts.missing:
            result.doubt = f"{absent} where it can be seen"
        else:
            result.problem = f"{absent}: they are skipped, cut or changed"
            result.lacks_inputs = True
    elif found.incomparable and not result.doubt:
        result.is_another_form = True
        result.doubt = (
            f"for {count(found.incomparable, 'sample')}, "
            "no output has the shape of one of the baseline's"
        )
    return result
