"""A whole kind of work in one file.

It launches nothing, so the engine's logic is tested in milliseconds. A variant's speed is its
variable SPEED, doubled by any patch, and its variable FAULT says how it misbehaves.
"""

from collections import Counter

from outpace import clock
from outpace.diagnose.diagnosis import Diagnosis
from outpace.job.kinds import Section
from outpace.journal import tables
from outpace.journal.records import Measurement
from outpace.journal.tables import Table
from outpace.run.failures.failure import LaunchFailed
from outpace.verify import timing
from outpace.verify.evidence import Machine, Record
from outpace.verify.verdict import CheckResult, decided
from outpace.verify.whole_case import WholeCase
from outpace.workloads.kind import Flag, Kind
from outpace.workloads.verdicts import judge_and_store
from outpace.workloads.workload import Confirmation, Screening, Workload


class FakeSection(Section):
    pairs_in_time: int = 1000
    """The time runs out after so many fresh pairs in one command."""


class FakePair(Record):
    speedup: float
    candidate_first: bool


class FakeCase(WholeCase):
    is_wrong: bool = False
    pairs: list[FakePair] = []  # noqa: RUF012

    @property
    def speedup(self):
        return timing.interval([pair.speedup for pair in self.pairs])

    def verdict(self):
        answer = (
            CheckResult("fail", "it is wrong")
            if self.is_wrong
            else CheckResult("pass", "it is right")
        )
        return decided(None, "ran", {"numerics": {"answer": answer}}, "rounding", self.terms.waived)


class FakeWork(Workload[FakePair]):
    subject = "fake"
    compared = "nothing"
    section_type = FakeSection
    case_type = FakeCase
    waivable = ("answer",)
    pair_table = Table("fake_pair", FakePair)
    machine = Machine(device="cpu", device_name="cpu", ranks=1, threads=1, cores=1, versions={})
    launches = Counter()  # noqa: RUF012
    pair_seconds = 0.001
    pairs_in_time = None
    """Overrides the job's own, for a test that resumes."""

    def _fault(self, candidate):
        return candidate.command.environment.get("FAULT")

    def _speed(self, candidate):
        """A fault is worth 50% in a trial, so that the search prefers it."""
        speed = float(candidate.command.environment.get("SPEED", 1))
        return speed * (1.5 if self._fault(candidate) else 1) * (2 if candidate.files else 1)

    def _judge(self, candidate, key, wrong_with, pairs=()):
        case = FakeCase(
            terms=self._terms(candidate), is_wrong=self._fault(candidate) in wrong_with, pairs=pairs
        )
        return judge_and_store(self._context.run, case, key)

    def examine(self):
        diagnosis = Diagnosis.of_other_work(
            self.machine, 1.0, 0.02, 0.001, self.pair_seconds, [("A call", "1 s")]
        )
        return diagnosis, self._judge(self._baseline, tables.BASELINE, [])

    def screen(self, candidate, lead, deadline):
        self.launches["screen"] += 1
        if self._fault(candidate) == "crash":
            raise LaunchFailed("crashed", "exited with status 1", "ValueError: no")
        if self._fault(candidate) == "machine":
            output = "RuntimeError: CUDA error: uncorrectable ECC error"
            raise LaunchFailed("crashed", "exited with status 1", output)
        cap = self._options.memory_cap_bytes
        if self._fault(candidate) == "hungry" and cap and cap < 2 << 30:
            raise LaunchFailed("crashed", "exited with status 1", "MemoryError")
        return Screening(self._speed(candidate), 1, looks_same=False)

    def launch_seconds(self, candidate):
        return 1e6 if self._fault(candidate) == "long_launch" else None

    def verify(self, candidate):
        if self._fault(candidate) == "long_audit":
            self._context.deadline -= self._context.launch_deadline - clock.now()
            raise LaunchFailed("out_of_time", "ran out of time")
        return self._judge(candidate, candidate.key, ["wrong"])

    def run_pair(self, candidate, number, candidate_first):
        if self._fault(candidate) == "long_launch" or self._context.seconds_left < 1:
            raise LaunchFailed("out_of_time", "ran out of time")
        if self.launches["pair"] >= (
            self.pairs_in_time or self._job.work["fake"].get("pairs_in_time", 1000)
        ):
            raise LaunchFailed("out_of_time", "ran out of time")
        if self._fault(candidate) == "crash_when_timed":
            raise LaunchFailed("crashed", "exited with status 1", "ValueError: late")
        self.launches["pair"] += 1
        speed = 1.0 if self._fault(candidate) == "lucky" else self._speed(candidate)
        return FakePair(
            speedup=speed * (1.001 if number % 2 else 0.999), candidate_first=candidate_first
        )

    def gain_of(self, candidate, pair):
        return pair.speedup

    def conclude(self, candidate, pairs, settled):
        verdict = self._judge(candidate, candidate.key, ["wrong", "wrong_when_timed"], pairs)
        speedups = [pair.speedup for pair in pairs]
        measured = Measurement.of_other_work(
            "a call", speedups, (1.0, 1 / self._speed(candidate)), (1, 1), []
        )
        return Confirmation(
            verdict, timing.interval(speedups), measured if pairs else None, settled
        )

    def failure_when_sealed(self):
        return None


KIND = Kind("fake", lambda: FakeWork, (Flag("pairs_in_time", int, "Fake: the pairs that fit."),))
REGISTERING = """
import fake_kind
from outpace.workloads import kinds

kinds.KINDS.append(fake_kind.KIND)
"""


def with_fake_kind(project, *words):
    return project.outpace_with(REGISTERING, *words)
