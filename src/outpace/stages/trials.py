"""One trial: a short measurement, an audit if it may win, and what became of it."""

import time
from dataclasses import dataclass

from outpace.job import variant
from outpace.job.spec import Job
from outpace.journal.records import Trial
from outpace.run.failure import LaunchFailed
from outpace.run.triage import Cause
from outpace.search.results import Fate
from outpace.search.strategy import Proposal
from outpace.units import size
from outpace.verify.verdict import Verdict
from outpace.workloads.context import Context
from outpace.workloads.seam import Workload

_ATTEMPTS = 3
_FATES: dict[Cause, Fate] = {"device_oom": "out_of_memory", "killed": "unknown", "communication": "unknown"}


@dataclass(frozen=True)
class Trials:
    context: Context
    workload: Workload
    job: Job
    cap_bytes: int | None
    on_cpu: bool

    def run(self, number: int, proposal: Proposal, lead: float, deadline: float) -> Trial | None:
        """None if the time ran out. `lead` is the speedup to beat."""
        started, settings = time.monotonic(), self.job.completed(proposal.point) or {}
        for attempt in range(_ATTEMPTS):
            trial = Trial(number=number, settings=settings, status="no_gain", reason=proposal.reason)
            self.context.progress.doing(f"trial {number}{' again' * bool(attempt)}: {trial.label}")
            try:
                self._measure(trial, lead, deadline)
            except LaunchFailed as failure:
                if failure.cause == "out_of_time":
                    return None
                self._attribute(trial, failure)
            if trial.fate != "machine_fault":
                break
        trial.seconds = time.monotonic() - started
        return trial

    def _measure(self, trial: Trial, lead: float, deadline: float) -> None:
        candidate = variant.build(self.context.workspace.project, self.job, trial.settings)
        screening = self.workload.screen(candidate, lead, deadline)
        trial.speedup, trial.peak_bytes, trial.verified = screening.speedup, screening.peak_bytes, screening.looks_same
        if self.cap_bytes and screening.peak_bytes > self.cap_bytes:
            trial.status, trial.fate = "failed", "out_of_memory"
            trial.detail = f"its peak of {size(screening.peak_bytes)} is over the cap"
        elif screening.speedup > lead:
            trial.status = "kept"
            if not screening.looks_same:
                reject_unless_same(trial, self.workload.verify(candidate))

    def _attribute(self, trial: Trial, failure: LaunchFailed) -> None:
        reading = failure.reading
        trial.status, trial.detail, trial.cause = "failed", failure.summary, reading.cause
        trial.speedup = trial.peak_bytes = None
        baseline = variant.build(self.context.workspace.project, self.job, {})
        if reading.machine_fault or failure.variant_key == baseline.key:
            trial.fate = "machine_fault"
        elif reading.cause == "host_oom":  # the memory model is of the device that computes
            trial.fate = "out_of_memory" if self.on_cpu else "unknown"
        else:
            trial.fate = "unknown" if failure.cause == "hung" else _FATES.get(reading.cause, "broken")
        if trial.fate == "out_of_memory":
            asked = (reading.allocated_bytes or 0) + (reading.requested_bytes or 0)
            trial.needed_bytes = max(asked, reading.capacity_bytes or 0, (self.on_cpu and self.cap_bytes) or 0) or None
            trial.detail = "ran out of memory" + f", asking for {size(asked)}" * bool(reading.allocated_bytes)


def reject_unless_same(trial: Trial, verdict: Verdict) -> bool:
    trial.verified = True
    if verdict.result != "same":
        failed = {check.name for check in verdict.checks if check.blocks}
        trial.status, trial.detail = verdict.result, verdict.reason
        trial.fate = "out_of_memory" if failed == {"memory"} else "wrong"
        if failed == {"memory"}:  # it fitted in its short trial, but not for longer
            trial.peak_bytes = None
    return verdict.result != "same"
