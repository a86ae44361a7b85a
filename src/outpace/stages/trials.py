"""One trial: a short measurement, an audit if it may win, and what became of it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from outpace import clock
from outpace.job.variant import Unwritable
from outpace.journal.records import Options, Trial
from outpace.run import triage
from outpace.run.failure import LaunchFailed
from outpace.run.triage import Cause, Reading
from outpace.search.results import Fate
from outpace.search.strategy import Proposal
from outpace.stages.menu import Menu
from outpace.units import size
from outpace.verify.verdict import Verdict
from outpace.workloads.context import Context
from outpace.workloads.seam import Workload
from outpace.workloads.training.effects import NoEffect

_ATTEMPTS = 3
_FATES: dict[Cause, Fate] = {"device_oom": "out_of_memory", "killed": "unknown", "communication": "unknown"}


@dataclass(frozen=True)
class Trials:
    context: Context
    workload: Workload
    menu: Menu
    on_cpu: bool

    @property
    def options(self) -> Options:
        return self.menu.options

    def run(
        self, number: int, proposal: Proposal, lead: float, deadline: float, always_audit: bool = False
    ) -> Trial | None:
        """None if the time ran out. `lead` is the speedup to beat. With number 0, it is numbered when it ends."""
        started, settings = clock.now(), self.menu.choice(proposal.point)
        for attempt in range(_ATTEMPTS):
            trial = Trial(number=number, settings=settings, status="no_gain", reason=proposal.reason)
            trial.terms = self.options.terms
            self.context.progress.doing(f"trial{f' {number}' * bool(number)}{' again' * bool(attempt)}: {trial.label}")
            try:
                self._measure(trial, lead, deadline, always_audit)
            except LaunchFailed as failure:
                if failure.cause == "out_of_time":
                    return None
                self.attribute(trial, failure)
            if trial.fate != "machine_fault":
                break
        else:
            trial.fate = "unknown" if trial.cause != "lost" and self._baseline_runs(deadline) else "machine_fault"
        trial.seconds = clock.now() - started
        return trial

    def run_on_top(
        self,
        number: int,
        proposal: Proposal,
        new: Collection[str],
        lead: float,
        deadline: float,
        always_audit: bool = False,
    ) -> Trial | None:
        """Try the `new` changes on top of the others. An earlier patch whose lines they leave unused is taken out."""
        trial = self.run(number, proposal, lead, deadline, always_audit)
        unused = set(trial.without_effect) if trial else set()
        if not unused or unused & {*new, *self.menu.job.settings}:
            return trial
        point = {name: value for name, value in proposal.point.items() if name not in unused}
        return self.run(number, replace(proposal, point=point), lead, deadline, always_audit)

    def _measure(self, trial: Trial, lead: float, deadline: float, always_audit: bool) -> None:
        try:
            candidate = self.menu.variant(trial.settings)
        except Unwritable as error:  # only each setting's first value was tried before the search
            raise NoEffect({error.name: f"{error.name} cannot reach the job: {error.reason}"}) from None
        screening = self.workload.screen(candidate, lead, deadline)
        trial.speedup, trial.peak_bytes, trial.verified = screening.speedup, screening.peak_bytes, screening.looks_same
        trial.place, trial.score = screening.place, screening.score
        if (cap := self.options.memory_cap_bytes) and screening.peak_bytes > cap:
            trial.status, trial.fate = "failed", "out_of_memory"
            trial.detail = f"its peak of {size(screening.peak_bytes)} is over the cap"
            return
        trial.status = "kept" if screening.speedup > lead else "no_gain"
        if always_audit or screening.is_suspect or (trial.status == "kept" and not screening.looks_same):
            self.reject_unless_same(trial, self.workload.verify(candidate))

    def _baseline_runs(self, deadline: float) -> bool:
        try:
            self.workload.screen(self.menu.variant({}), 1.0, deadline)
        except LaunchFailed:
            return False
        return True

    def attribute(self, trial: Trial, failure: LaunchFailed) -> None:
        trial.status, trial.detail = "failed", failure.summary
        trial.output = failure.relevant_output()
        if isinstance(failure, NoEffect):
            trial.fate, trial.without_effect = "no_effect", failure.changes
            trial.speedup = trial.peak_bytes = None
        elif failure.reading.machine_fault or failure.variant_key == self.menu.variant({}).key:
            trial.fate, trial.speedup = "machine_fault", None
            trial.cause = "lost" if failure.cause == "lost" else None
        else:
            self._blame(trial, failure.reading, "unknown" if failure.cause == "hung" else "broken")

    def reject_unless_same(self, trial: Trial, verdict: Verdict) -> bool:
        trial.verified = True
        if verdict.result != "same":
            trial.status, trial.detail, trial.fate = verdict.result, verdict.reason, "wrong"
            trial.terms = self.options.terms
            if {check.name for check in verdict.checks if check.blocks} == {"memory"}:
                trial.fate, trial.peak_bytes = "out_of_memory", None  # it fitted only in its short trial
            elif verdict.result == "failed":
                self._blame(trial, triage.read(verdict.reason), "wrong")
        return verdict.result != "same"

    def _blame(self, trial: Trial, reading: Reading, otherwise: Fate) -> None:
        trial.cause, trial.fate = reading.cause, _FATES.get(reading.cause, otherwise)
        trial.speedup = trial.peak_bytes = None
        if reading.cause == "host_oom":  # the memory model is of the device that computes
            trial.fate = "out_of_memory" if self.on_cpu else "unknown"
        if trial.fate == "out_of_memory":
            asked = (reading.allocated_bytes or 0) + (reading.requested_bytes or 0)
            cap = self.options.memory_cap_bytes if self.on_cpu else None
            trial.needed_bytes = max(asked, reading.capacity_bytes or 0, cap or 0) or None
            trial.detail = "ran out of memory" + f", needing {size(asked)}" * bool(reading.allocated_bytes)
