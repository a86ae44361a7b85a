"""The number formats that a run used, and the size of their rounding."""

from outpace.verify.evidence import Audit

# How far the perturbed run's weights are moved. For low precision it is the format's unit roundoff.
# An fp32 sum of n terms in another order moves by about sqrt(n) roundoffs, so there it is 64 of
# them (n = 4096).
FULL_PRECISION = 64 * 2.0**-24
UNITS = {"tf32": 2.0**-11, "float16": 2.0**-11, "bfloat16": 2.0**-8, "float8": 2.0**-4}
_HALVES = ("float16", "bfloat16")
_UNITS_OF_CODES = {"8-bit int8": 2.0**-7, "8-bit uint8": 2.0**-7}


def census(audit: Audit) -> set[str]:
    """Return every use of a number format in the run, such as `bfloat16 autocast`."""
    return _arithmetic(audit) | {f"{name} weights" for name in _quantised(audit)}


def _arithmetic(audit: Audit) -> set[str]:
    found = {f"{dtype} weights" for dtype in stored(audit).values()}
    for rank in audit.ranks:
        found |= {f"{dtype} autocast" for dtype in rank.autocast}
        found |= set(rank.formats)
        found |= {"tf32 matmul"} if rank.tf32 else set()
    return found


def halves(audit: Audit) -> list[str]:
    """Return the uses of 16-bit formats."""
    return sorted(entry for entry in _arithmetic(audit) if entry.split()[0] in _HALVES)


def _quantised(audit: Audit) -> set[str]:
    return {name for rank in audit.ranks for name in rank.quantised}


def stored(audit: Audit) -> dict[str, str]:
    """Return the dtype of each parameter that is not quantised."""
    return {
        name: p.dtype
        for rank in audit.ranks
        for name, p in rank.parameters.items()
        if not p.quantised
    }


def stored_in_16_bits(audit: Audit) -> set[str]:
    return {name for name, dtype in stored(audit).items() if dtype in _HALVES}


def recast(baseline: Audit, candidate: Audit) -> str | None:
    """Return a parameter that the two store in different formats, in words, if there is one."""
    if not baseline.ranks or not candidate.ranks:
        return None
    theirs = candidate.ranks[0].parameters
    for name, parameter in baseline.ranks[0].parameters.items():
        before, after = (
            "quantised" if p.quantised else p.dtype
            for p in (parameter, theirs.get(name, parameter))
        )
        if before != after:
            return f"{name} is {after}, and in the baseline {before}"
    return None


def store_alike(baseline: Audit, candidate: Audit) -> bool:
    """Return whether both sides store their parameters in the same formats."""
    return _quantised(baseline) == _quantised(candidate) and not recast(baseline, candidate)


def unit(*audits: Audit) -> float:
    """Return the size of the coarsest rounding.

    Quantised weights that all the runs share add none.
    """
    formats = {
        entry.split()[0].partition("_")[0] for audit in audits for entry in _arithmetic(audit)
    }
    units = [UNITS.get(name, FULL_PRECISION) for name in {*formats, "float32"}]
    codes = [_quantised(audit) for audit in audits if audit.ranks]
    unshared = {name for own in codes for name in own if not all(name in other for other in codes)}
    return max(units + [_UNITS_OF_CODES.get(name, UNITS["float8"]) for name in unshared])


def compute_dtype(audit: Audit) -> str:
    formats = {entry.split()[0] for entry in census(audit) if "reduction" not in entry}
    return next((name for name in ("bfloat16", "float16", "tf32") if name in formats), "float32")
