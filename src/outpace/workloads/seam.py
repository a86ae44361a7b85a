"""What the search needs from a kind of work."""

from dataclasses import dataclass
from typing import Protocol

from outpace.job.variant import Variant
from outpace.journal.records import Measurement
from outpace.verify.timing import Speedup
from outpace.verify.verdict import Verdict


@dataclass(frozen=True)
class Screening:
    speedup: float
    peak_bytes: int
    looks_same: bool
    """Its light fingerprints match the baseline's, so its audit can wait until it is the finalist."""


@dataclass(frozen=True)
class Confirmation:
    verdict: Verdict
    speedup: Speedup | None
    measurement: Measurement | None
    settled: bool


class Workload(Protocol):
    def screen(self, candidate: Variant, deadline: float) -> Screening:
        """One short measurement against the baseline. Raises LaunchFailed."""

    def verify(self, candidate: Variant) -> Verdict:
        """Every check that needs no timed run."""

    def confirm(self, candidate: Variant) -> Confirmation:
        """Fresh pairs until the answer is clear or the time is spent, then every check."""
