"""The outcome of a trial of work that has figures besides its speed, which may have limits."""

from dataclasses import dataclass, field

from outpace.workloads.workload import Screening


@dataclass(frozen=True)
class LimitedScreening(Screening):
    figures: dict[str, float] = field(default_factory=dict)
    limit_use: float | None = None
    """The largest share of a limit that it uses. Above 1 it misses that limit."""
    nearest_limit: str = ""
    """That figure and its limit, in words."""
