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
    """Its light fingerprints match the other side's, so its audit can wait until it is the finalist."""


@dataclass(frozen=True)
class Confirmation:
    verdict: Verdict
    speedup: Speedup | None
    measurement: Measurement | None
    settled: bool


class Workload(Protocol):
    def screen(self, candidate: Variant, leader: Variant, leader_speedup: float, deadline: float) -> Screening:
        """One short measurement of the speedup over the baseline. Raises LaunchFailed.

        Where it can, it measures against the leader, so that one lucky reading does not raise the bar for the rest.
        """

    def verify(self, candidate: Variant) -> Verdict:
        """The checks that an audit answers."""

    def verify_finalist(self, candidate: Variant, spare_seconds: float) -> Verdict:
        """Those, and the ones that run once. The optional among them leave `spare_seconds` of the budget."""

    def confirm(self, candidate: Variant) -> Confirmation:
        """For a verified finalist: fresh pairs until the answer is clear or the time is spent, then every check."""
