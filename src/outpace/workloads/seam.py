"""What the search needs from a kind of work."""

from dataclasses import dataclass
from typing import Protocol

from outpace.diagnose.finding import Finding
from outpace.job.variant import Variant
from outpace.journal.records import Measurement
from outpace.verify.timing import Speedup
from outpace.verify.verdict import Verdict


@dataclass(frozen=True)
class Screening:
    speedup: float
    peak_bytes: int
    looks_same: bool
    """Its light fingerprints match the baseline's or a verified candidate's, so only as finalist is it audited."""
    place: str = ""


@dataclass(frozen=True)
class Confirmation:
    verdict: Verdict
    speedup: Speedup | None
    measurement: Measurement | None
    settled: bool


class Workload(Protocol):
    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        """One short measurement of the speedup over the baseline, cut off far below `lead`. Raises LaunchFailed."""

    def verify(self, candidate: Variant) -> Verdict:
        """The checks that an audit answers."""

    def verify_finalist(self, candidate: Variant, spare_seconds: float) -> Verdict:
        """Those, and the ones that run once. The optional among them leave `spare_seconds` of the budget."""

    def confirm(self, candidate: Variant) -> Confirmation:
        """For a verified finalist: fresh pairs until the answer is clear or the time is spent, then every check."""

    def locate(self, candidate: Variant) -> Finding | None:
        """For a candidate that was judged different: the part of it that departs first, if one can be named."""

    def failure_when_sealed(self) -> str | None:
        """Why the baseline does not run under the seal that a model's code gets, if it does not."""
