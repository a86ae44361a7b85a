"""Private. An OpenAI-compatible server under load."""

from typing import TYPE_CHECKING

from outpace import units
from outpace.workloads.kind import OBJECTIVE, PYTHON, Flag, Kind

if TYPE_CHECKING:
    from outpace.workloads.workload import Workload


def _load() -> type["Workload"]:
    from outpace.workloads.serving.serving import ServingWork

    return ServingWork


def _limits(entries: list[str]) -> dict[str, float]:
    limits = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        if name == "throughput":
            limits[name] = float(value)
        elif value.endswith("ms"):
            limits[name] = float(value[:-2]) / 1000
        else:
            limits[name] = units.parse_seconds(value)
    return limits


_FLAGS = (
    OBJECTIVE,
    PYTHON,
    Flag("requests", str, "Serving: the requests, as JSON Lines.", "FILE"),
    Flag("concurrency", int, "Serving: requests at once.  [default: 8]"),
    Flag(
        "limits",
        list[str],
        "Serving: as ttft=2s, tpot=0.05s or throughput=100.",
        "NAME=VALUE",
        name="--limit",
        parse=_limits,
    ),
    Flag("scorer", str, "Serving: the model that tells a near-tie from a wrong answer.", "MODEL"),
    Flag("batch_invariant", bool, "Serving: require identical output alone and batched."),
    Flag("matches_trainer", bool, "Serving: require a trainer's log-probabilities."),
)
KIND = Kind("serving", _load, _FLAGS, implied_by="requests")
