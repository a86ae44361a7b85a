"""The sizes of rounding, and the tolerances that follow from a perturbed baseline's drift."""

from collections.abc import Iterable

import numpy as np

from outpace.verify import precision
from outpace.verify.evidence import Array
from outpace.verify.tolerance import FACTOR

UNSTEADY = (
    "two runs of the baseline differ by more than rounding explains. If it draws random numbers "
    "that no seed fixes, or seeds from the clock, give it a fixed seed"
)
_MOST_DRIFT = 0.15
_MOST_UNITS = 2000
_INT8_UNIT = 2.0**-7


def unit(ours: Iterable[str], theirs: Iterable[str]) -> float:
    """Return the size of the coarsest rounding. Quantised weights that both sides have add none."""
    units = [precision.FULL_PRECISION]
    for entry in {*ours, *theirs}:
        name = entry.split()[0]
        if not name.endswith("-bit"):
            units.append(precision.UNITS.get(name, precision.FULL_PRECISION))
        elif entry not in ours or entry not in theirs:
            units.append(_INT8_UNIT if "int8" in entry else precision.UNITS["float8"])
    return max(units)


def near_tie(unit: float) -> float:
    """Return the gap in log-probability that rounding can overturn."""
    return 0.01 if unit <= precision.FULL_PRECISION else 0.3


def allowed(drift: Array, unit: float) -> float:
    return FACTOR * max(float(np.max(drift, initial=0.0)), unit)


def is_unsteady(drift: Array, unit: float) -> bool:
    """Return whether the drift is so large that a bound made from it would refuse nothing."""
    return not np.max(drift, initial=0.0) <= min(_MOST_DRIFT, _MOST_UNITS * unit)


def scales(fingerprints: Array) -> Array:
    """Return the norm that each row's error is relative to. A row near zero takes the usual one."""
    norms = fingerprints[:, 0]
    return np.maximum(norms, max(float(np.median(norms)), 1e-30))
