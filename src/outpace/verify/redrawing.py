"""Compares models whose regrouped parameters start from other random values.

The parameters are paired by their order, and both sides are audited again from the same seeded
values. The values that each side had drawn are compared by their distribution.
"""

import math
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from outpace.verify import regrouping
from outpace.verify.evidence import Array, Audit, Parameter, Rank

_DEVIATIONS = 5
_FEWEST_TO_COMPARE = 16
_EXACT = 1e-9


class Piece(NamedTuple):
    """A range of the elements of one of the baseline's parameters."""

    source: str
    start: int
    stop: int
    size: float
    """The root mean square of that parameter's first values."""


Pairing = tuple[tuple[str, str, tuple[Piece, ...]], ...]
"""The name and shape of each side's unmatched parameters, and the pieces that each consists of."""


def pairing(baseline: Audit, candidate: Audit) -> Pairing:
    """Return the likeliest pairing of the unmatched parameters, which is empty if there is none."""
    ours, theirs = regrouping.unmatched(baseline, candidate)
    first = regrouping.first_values(baseline.ranks[0])
    if not ours.keys() <= first.keys() or baseline.ranks[0].sharded or candidate.ranks[0].sharded:
        return ()
    whole = {
        name: Piece(name, 0, _count(p), float(f"{first[name][0] / math.sqrt(_count(p)):.3g}"))
        for name, p in ours.items()
    }
    kept = {name for name, p in ours.items() if name in theirs and theirs[name].shape == p.shape}
    # Values that were copied must be compared as they are.
    replaced = kept if _are_copied(baseline, candidate, kept) else ours.keys()
    found: list[tuple[str, str, tuple[Piece, ...]]] = [
        (name, str(p.shape), (whole[name],)) for name, p in ours.items() if name in replaced
    ]
    sources = [whole[name] for name in _in_order(ours, kept) if name in replaced]
    for name in _in_order(theirs, kept) if sources else ():
        found.append((name, str(theirs[name].shape), _take(sources, _count(theirs[name]))))
    return tuple(found)


def _are_copied(baseline: Audit, candidate: Audit, kept: set[str]) -> bool:
    """Return whether the regrouped weights, without their biases, hold the very same values."""
    ours, theirs = (
        math.hypot(
            *(
                values[0]
                for name, values in regrouping.first_values(audit.ranks[0]).items()
                if name in side and name not in kept and not regrouping.is_bias(name)
            )
        )
        for audit, side in zip(
            (baseline, candidate), regrouping.unmatched(baseline, candidate), strict=True
        )
    )
    return math.isclose(ours, theirs, rel_tol=_EXACT)


def are_random(as_run: Audit, seeded: Audit) -> bool:
    """Return whether the replaced values were drawn, and not loaded: another seed changes them."""
    first = regrouping.first_values(as_run.ranks[0])
    return not any(
        math.isclose(each[3], first[name][0] / math.sqrt(each[0]), rel_tol=_EXACT)
        for name, each in _moments(seeded.ranks[0]).items()
        if not _is_constant(each)
    )


def _is_constant(moments: Array) -> bool:
    count, mean, _, size = moments
    return bool(size == 0 or (count > 1 and math.isclose(abs(mean), size)))


def regrouped(baseline: Audit, candidate: Audit) -> tuple[tuple[str, str], ...]:
    """Return the names and shapes of the parameters that only one side has."""
    ours, theirs = (
        {(name, str(p.shape)) for name, p in audit.ranks[0].parameters.items()}
        for audit in (baseline, candidate)
    )
    return tuple(sorted(ours ^ theirs))


def _count(parameter: Parameter) -> int:
    return math.prod(parameter.shape)


def _in_order(parameters: dict[str, Parameter], kept: set[str]) -> list[str]:
    """Return the other names in the order in which their values would be joined.

    Biases come last, and the parameters of like heads, experts or blocks come together.
    """
    names = [name for name in parameters if name not in kept]
    roles = {name: re.sub(r"\.\d+(?=\.)", "", name) for name in names}
    order = list(dict.fromkeys(roles.values()))
    return sorted(names, key=lambda name: (regrouping.is_bias(name), order.index(roles[name])))


def _take(sources: list[Piece], count: int) -> tuple[Piece, ...]:
    """Remove so many elements from the front of `sources`, and return them."""
    taken = []
    while count and sources:
        piece = sources.pop(0)
        stop = min(piece.stop, piece.start + count)
        taken.append(piece._replace(stop=stop))
        count -= stop - piece.start
        if stop < piece.stop:
            sources.insert(0, piece._replace(start=stop))
    return tuple(taken)


def other_distribution(ours: Rank, theirs: Rank) -> str | None:
    """Describe how the values that the sides drew differ by more than chance, if they do."""
    before = _moments(ours)
    after = _moments(theirs)
    for name, expected in before.items():
        found = after.get(name)
        if found is None or found[0] != expected[0]:
            return f"no parameter takes the place of {name}"
        is_constant = _is_constant(expected) or _is_constant(found)
        if not is_constant and expected[0] < _FEWEST_TO_COMPARE:
            continue
        chance = 1e-6 if is_constant else _DEVIATIONS / math.sqrt(expected[0])
        # The mean varies more than the sizes do.
        allowed = np.array([0, math.sqrt(2), 1, 1]) * chance * expected[3]
        if (np.abs(found - expected) > allowed).any():
            return (
                f"the first values for {name} have a mean of {found[1]:.2g} and a size of "
                f"{found[3]:.3g}, and the baseline's {expected[1]:.2g} and {expected[3]:.3g}"
            )
    distinct = [len({tuple(each) for each in side.values()}) for side in (before, after)]
    return "several parameters start from the same values" if distinct[1] < distinct[0] else None


def _moments(rank: Rank) -> dict[str, Array]:
    """Return each source's number of values, their mean, mean size and root mean square."""
    sums: dict[str, Array] = defaultdict(lambda: np.zeros(4))
    for name, *values in rank.drawn:
        sums[name] += values
    return {
        name: np.array([count, total / count, sizes / count, math.sqrt(squares / count)])
        for name, (count, total, sizes, squares) in sums.items()
    }
