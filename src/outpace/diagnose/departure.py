"""Finds the first module at which two runs part."""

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
    name: str
    kind: str
    place: str
    maker: str
    """The module whose own code gave the value."""
    shape: list[int]
    dtype: str
    values: Packed


def first_departure(ours: list[Mark], theirs: list[Mark], allowed: float) -> Finding | None:
    """`allowed` is a share of each value's size. Values of other shapes cannot be compared, and are passed over."""
    expected, agreed = {(mark.name, mark.kind): mark for mark in ours}, ""
    # A gradient that is zero in exact arithmetic is pure rounding noise, of any relative size.
    floor = 1e-3 * max((unpack(mark.values)[0] for mark in ours if mark.kind == "weight gradient"), default=0.0)
    for mark in theirs:
        known = expected.get((mark.name, mark.kind))
        if known is None or known.shape != mark.shape:
            continue
        before, after = unpack(known.values)[1:], unpack(mark.values)[1:]
        size = max(float(np.linalg.norm(before)), floor * (mark.kind == "weight gradient"), 1e-30)
        error, what = float(np.linalg.norm(after - before)) / size, _WHAT[mark.kind].format(name=mark.name)
        if not error <= allowed:
            formats = f", as {mark.dtype} and not {known.dtype}" if mark.dtype != known.dtype else ""
            inside = f"the code of {mark.maker}" if mark.maker else "the code outside the model"
            return Finding(
                kind="departure",
                title=f"The first value that departs is {what}, by {error:.1e} of its size{formats}",
                place=mark.place,
                advice=f"Look at {inside}" + (f": {agreed} still agrees." if agreed else "."),
                wrong=True,
            )
        agreed = what
    return None
