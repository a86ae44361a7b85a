"""The registry of the kinds of work."""

from outpace.errors import OutpaceError
from outpace.workloads import function, inference, metric, serving, training
from outpace.workloads.kind import Kind

KINDS = [
    training.KIND,
    inference.KIND,
    serving.KIND,
    function.KIND,
    metric.KIND,
]


def named(name: str) -> Kind:
    for kind in KINDS:
        if kind.name == name:
            return kind
    known = ", ".join(kind.name for kind in KINDS)
    raise OutpaceError(f"{name!r} is not a kind of work.", f"The kinds are: {known}.")
