"""Private. Runs that are judged by a score over seeds."""

from typing import TYPE_CHECKING, Any

from outpace import units
from outpace.workloads.kind import OBJECTIVE, PYTHON, Flag, Kind

if TYPE_CHECKING:
    from outpace.workloads.workload import Workload


def _load() -> type["Workload"]:
    from outpace.workloads.metric.metric import MetricWork

    return MetricWork


def _command(text: str) -> str:
    from outpace.job.command import Command

    return Command.from_text(text).text()


def _defaults(typed: dict[str, Any]) -> dict[str, Any]:
    defaults = {}
    if "target" in typed:
        defaults["objective"] = "time"
    if "held_out" in typed:
        defaults["name"] = "bits per byte"
    return defaults


_FLAGS = (
    OBJECTIVE,
    PYTHON,
    Flag("name", str, "Metric: the score's name in the output.", "NAME", name="--metric"),
    Flag("maximize", bool, "Metric: higher is better."),
    Flag("margin", float, "Metric: how much worse counts as no worse.  [default: 1% of the score]"),
    Flag("target", float, "Metric: the score that each run must reach."),
    Flag(
        "run_seconds",
        str,
        "Metric: stop each run after this long.",
        "DURATION",
        name="--run-time",
        parse=units.parse_seconds,
    ),
    Flag("seeds", int, "Metric: seeds for the final claim.  [default: until it is clear]"),
    Flag(
        "evaluator",
        str,
        "Metric: a command that prints the score of what the job saved.",
        "CMD",
        parse=_command,
    ),
    Flag("held_out", str, "Metric: text on which Outpace measures bits per byte.", "FILE"),
    Flag("predictor", str, "Metric: returns the trained model, for --held-out.", "FILE:NAME"),
)
KIND = Kind("metric", _load, _FLAGS, implied_by="name", defaults=_defaults)
