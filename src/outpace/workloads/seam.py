"""What `compare`, the search and `evolve` need from a kind of work."""

import abc
from dataclasses import dataclass
from pathlib import Path

from outpace.diagnose.diagnosis import Diagnosis
from outpace.diagnose.finding import Finding
from outpace.diagnose.profile import Profile, Scene
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Measurement, Options
from outpace.run.failure import LaunchFailed
from outpace.verify.case import Terms
from outpace.verify.evidence import Machine
from outpace.verify.score_types import Score
from outpace.verify.timing import Speedup
from outpace.verify.verdict import Verdict
from outpace.workloads.context import Context


@dataclass(frozen=True)
class Screening:
    speedup: float
    """For a score: a stand-in that grows with it, and is 1 for the baseline."""
    peak_bytes: int
    looks_same: bool
    """Its light fingerprints match the baseline's or a verified candidate's, so only as finalist is it audited."""
    place: str = ""
    score: float | None = None
    is_suspect: bool = False
    """It is to be verified even if it did not win."""


@dataclass(frozen=True)
class Confirmation:
    verdict: Verdict
    speedup: Speedup | None
    measurement: Measurement | None
    settled: bool
    score: Score | None = None

    @property
    def shows_a_gain(self) -> bool:
        return self.speedup.speed == "faster" if self.speedup else bool(self.score and self.score.standing == "better")


class Workload(abc.ABC):
    """Every method raises LaunchFailed when the baseline fails or the time runs out."""

    def __init__(self, context: Context, job: Job, baseline: Variant, options: Options) -> None:
        self._context, self._job, self._baseline, self._options = context, job, baseline, options

    @property
    @abc.abstractmethod
    def machine(self) -> Machine: ...

    @property
    def sources(self) -> list[str]:
        """The project's files that the baseline was seen to import."""
        return []

    @abc.abstractmethod
    def examine(self) -> tuple[Diagnosis, Verdict]:
        """The baseline against itself: what it costs, the noise, and which checks can run on it."""

    def profile(self, subject: Variant, trace: Path | None = None) -> tuple[Profile, Scene] | None:
        return None

    @abc.abstractmethod
    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        """One short measurement of the gain over the baseline, cut off far below `lead`. Raises LaunchFailed."""

    @abc.abstractmethod
    def verify(self, candidate: Variant) -> Verdict:
        """The checks that an audit answers."""

    def verify_finalist(self, candidate: Variant, spare_seconds: float) -> Verdict:
        """Those, and the ones that run once. The optional among them leave `spare_seconds` of the budget."""
        return self.verify(candidate)

    @abc.abstractmethod
    def confirm(self, candidate: Variant) -> Confirmation:
        """For a verified finalist: fresh pairs until the answer is clear or the time is spent, then every check."""

    def locate(self, candidate: Variant) -> Finding | None:
        """For a candidate that was judged different: the part of it that departs first, if one can be named."""
        return None

    def departure(self, candidate: Variant) -> str | None:
        """That in a sentence. The verdict stands without it, so a failed launch gives none."""
        try:
            found = self.locate(candidate)
        except LaunchFailed:
            return None
        return found.sentence if found else None

    @abc.abstractmethod
    def failure_when_sealed(self) -> str | None:
        """Why the baseline does not run under the seal that a model's code gets, if it does not."""

    def _terms(self, candidate: Variant) -> Terms:
        names = {*candidate.files, *self._baseline.files}
        changed = sorted(name for name in names if candidate.files.get(name, 0) != self._baseline.files.get(name, 0))
        return Terms(
            allow=self._options.allow,
            memory_cap_bytes=self._options.memory_cap_bytes,
            waived=self._options.waived,
            baseline_files=sorted(self._baseline.files),
            candidate_files=sorted(candidate.files),
            changed_locked_files=[name for name in changed if self._job.locked.holds(name)],
            has_tests=bool(self._job.tests),
        )
