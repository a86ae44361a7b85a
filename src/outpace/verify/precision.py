"""The number formats that a run used, and the size of their rounding."""

from outpace.verify.evidence import Audit

# How far the reference run's weights are moved. For low precision it is the format's unit roundoff. An fp32
# sum of n terms in another order moves by about sqrt(n) roundoffs, so there it is 64 of them (n = 4096).
FULL_PRECISION = 64 * 2.0**-24
UNITS = {"tf32": 2.0**-11, "float16": 2.0**-11, "bfloat16": 2.0**-8, "float8": 2.0**-4}


def census(audit: Audit) -> set[str]:
    found: set[str] = set()
    for rank in audit.ranks:
        found |= {f"{parameter.dtype} weights" for parameter in rank.parameters.values()}
        found |= {f"{dtype} autocast" for dtype in rank.autocast}
        found |= set(rank.formats)
        found |= {"tf32 matmul"} if rank.tf32 else set()
    return found


def unit(*audits: Audit) -> float:
    formats = {entry.split()[0].partition("_")[0] for audit in audits for entry in census(audit)}
    return max(UNITS.get(name, FULL_PRECISION) for name in {*formats, "float32"})


def compute_dtype(audit: Audit) -> str:
    formats = {entry.split()[0] for entry in census(audit) if "reduction" not in entry}
    return next((name for name in ("bfloat16", "float16", "tf32") if name in formats), "float32")
