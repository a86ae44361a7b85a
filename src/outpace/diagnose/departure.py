"""Finds the first module at which two runs differ."""

import numpy as np
from pydantic import BaseModel

from outpace.diagnose.finding import Finding
from outpace.verify.evidence import Packed, unpack

_WHAT = {
    "input": "the input of {name}",
    "output": "the output of {name}",
    "output gradient": "the gradient that reaches {name}",
    "weight gradient": "the gradient of {name}",
}


class Mark(BaseModel):
    """A fingerprint of one module's input, output or gradient."""

    name: str
    kind: str
    location: str
    maker: str
    """The module whose own code gave the value."""
    shape: list[int]
    dtype: str
    values: Packed


def first_departure(ours: list[Mark], theirs: list[Mark], allowed: float) -> Finding | None:
    """Return a finding on the first of `theirs` that differs from ours by more than `allowed`.

    `allowed` is a share of each value's size. Values of different shapes cannot be compared, and
    are skipped.
    """
    expected = {(mark.name, mark.kind): mark for mark in ours}
    agreed = ""
    # A gradient that is zero in exact arithmetic is pure rounding noise, of any relative size.
    floor = 1e-3 * max(
        (unpack(mark.values)[0] for mark in ours if mark.kind == "weight gradient"), default=0.0
    )
    for mark in theirs:
        known = expected.get((mark.name, mark.kind))
        if known is None or known.shape != mark.shape:
            continue
        before = unpack(known.values)[1:]
        after = unpack(mark.values)[1:]
        least_size = floor if mark.kind == "weight gradient" else 0.0
        size = max(float(np.linalg.norm(before)), least_size, 1e-30)
        error = float(np.linalg.norm(after - before)) / size
        what = _WHAT[mark.kind].format(name=mark.name)
        if not error <= allowed:
            formats = (
                f", as {mark.dtype} and not {known.dtype}" if mark.dtype != known.dtype else ""
            )
            inside = f"the code of {mark.maker}" if mark.maker else "the code outside the model"
            return Finding(
                kind="departure",
                title=(
                    f"The first value that departs is {what}, by {error:.1e} of its size{formats}"
                ),
                location=mark.location,
                advice=f"Look at {inside}" + (f": {agreed} still agrees." if agreed else "."),
                wrong=True,
            )
        agreed = what
    return None
