"""Private. A kernel or module, judged against its reference."""

from typing import TYPE_CHECKING

from outpace.workloads.kind import PYTHON, Flag, Kind

if TYPE_CHECKING:
    from outpace.workloads.workload import Workload


def _load() -> type["Workload"]:
    from outpace.workloads.function.function import FunctionWork

    return FunctionWork


def _sizes(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


_FLAGS = (
    PYTHON,
    Flag("inputs", str, "Function: `make(seed, size)` returns the arguments.", "FILE:NAME"),
    Flag(
        "sizes", str, "Function: the sizes, as 16,1000. The largest is timed.", "LIST", parse=_sizes
    ),
    Flag("forward_only", bool, "Function: compare no gradients."),
)
KIND = Kind("function", _load, _FLAGS, implied_by="inputs")
