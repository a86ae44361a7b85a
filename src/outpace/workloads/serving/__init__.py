"""Private. An OpenAI-compatible server under load."""

from typing import TYPE_CHECKING

from outpace import units
from outpace.workloads.kind import OBJECTIVE, PYTHON, Flag, Kind

if TYPE_CHECKING:
    from outpace.workloads.workload import Workload


_EXAMPLES = "ttft_p99=2s, tpot=50ms or throughput=100"


def _load() -> type["Workload"]:
    from outpace.workloads.serving.serving import ServingWork

    return ServingWork


def _limits(entries: list[str]) -> dict[str, float]:
    limits = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        try:
            if name == "throughput":
                limits[name] = float(value)
            elif value.endswith("ms"):
                limits[name] = float(value[:-2]) / 1000
            else:
                limits[name] = units.parse_seconds(value)
        except ValueError:
            raise ValueError(f"must be written as {_EXAMPLES}, not {entry!r}") from None
    return limits


_FLAGS = (
    OBJECTIVE,
    PYTHON,
    Flag("requests", str, "Serving: the requests, as JSON Lines.", "FILE"),
    Flag("concurrency", int, "Serving: requests at once.  [default: 8]"),
    Flag("rate", float, "Serving: requests that arrive in a second, at random times.", "N"),
    Flag("timestamps", bool, "Serving: send each request at the `timestamp` in its line."),
    Flag(
        "limits",
        list[str],
        f"Serving: as {_EXAMPLES}.",
        "NAME=VALUE",
        name="--limit",
        parse=_limits,
    ),
    Flag("draft_model", str, "Serving: a model to try for speculative decoding.", "MODEL"),
    Flag("scorer", str, "Serving: the model that tells a near-tie from a wrong answer.", "MODEL"),
    Flag("batch_invariant", bool, "Serving: require identical output alone and batched."),
    Flag("matches_trainer", bool, "Serving: require a trainer's log-probabilities."),
)
KIND = Kind("serving", _load, _FLAGS, implied_by="requests")
