"""Chooses the part of a long job on which it is judged."""

from collections.abc import Callable
from dataclasses import dataclass

from outpace.run.failures.failure import LaunchFailed
from outpace.verify.inference.evidence import Script
from outpace.workloads.inference.plan import Slice

FIRST_RECORDS = 4
_FEWEST_RECORDS = 16
_LEEWAY = 2.0
_LEAST_GROWTH = 1.5
_MOST_FITS = 3
_MORE_PADDING = 0.02

Audit = Callable[[Slice, float, bool], Script]
"""Runs the baseline on a slice, and stops it after some seconds: inside a call too, if asked."""


def choose(
    audit: Audit, data_files: Callable[[list[str]], Slice], seconds: float
) -> tuple[Slice, Script]:
    """Return a slice that takes about `seconds` after start-up, and the baseline's audit on it.

    A shorter input is preferred to stopping the job, which then reaches its end and writes results.
    """
    whole = audit(Slice(), seconds, True)
    if not whole.was_stopped:
        return Slice(), whole
    fitter = _Fitter(audit, seconds, whole)
    found = (
        fitter.fitted(data_files(whole.opened))
        or fitter.fitted(Slice(all_records=whole.loader_length, is_of_a_loader=True))
        or fitter.fitted(Slice(all_records=whole.loader_length))
        or fitter.fitted(Slice(all_records=whole.longest_sequence))
    )
    if found:
        return found
    longer = audit(Slice(), _LEEWAY * seconds, False)
    if not longer.was_stopped:
        return Slice(), longer
    shorter = longer if whole.unfinished_rows else whole
    return Slice(calls=shorter.calls, known_calls=longer.calls), shorter


@dataclass(frozen=True)
class _Fitter:
    audit: Audit
    seconds: float
    whole: Script
    """The stopped run on the whole input."""

    @property
    def _batch(self) -> int:
        """The number of samples in a call of the whole job."""
        whole = self.whole
        return max(1, whole.unfinished_rows, whole.rows // max(1, whole.calls))

    def fitted(self, everything: Slice) -> tuple[Slice, Script] | None:
        """Run a few of the records, and then as many as the time allows."""
        whole = self.whole
        part = everything.model_copy(update={"records": FIRST_RECORDS, "block": self._batch})
        # A sequence no longer than a batch may be that batch.
        fewest = _FEWEST_RECORDS if part.files else max(_FEWEST_RECORDS, self._batch + 1)
        if part.all_records < fewest or not (script := self._to_its_end(part)):
            return None
        if script.rows > _LEEWAY * whole.rows + whole.unfinished_rows:
            return None  # these records are not its input
        growth = self.seconds / script.working_seconds
        if whole.calls:
            growth = (whole.rows + whole.steps) / (script.rows + script.steps)
        for _ in range(_MOST_FITS):
            is_too_padded = self._is_too_padded(part, script)
            if growth < _LEAST_GROWTH and not (is_too_padded and part.how == "blocks"):
                break
            larger = self._grown(part, growth, is_too_padded)
            if found := self._to_its_end(larger):
                part, script = larger, found
                growth = self.seconds / script.working_seconds if part.records else 0.0
            else:
                growth /= _LEEWAY
        part.saved_startup_seconds = max(0.0, whole.startup_seconds - script.startup_seconds)
        if part.records and script.rows < self._batch:
            part.larger_batch = self._batch
        return None if self._is_too_padded(part, script) else (part, script)

    def _grown(self, part: Slice, growth: float, is_too_padded: bool) -> Slice:
        records = max(FIRST_RECORDS, int(part.records * growth))
        if _LEEWAY * records >= part.all_records:
            return Slice()  # the whole job is hardly longer
        if records > part.block:
            records -= records % part.block
        how = "alike" if is_too_padded else part.how
        return part.model_copy(update={"records": records, "how": how})

    def _is_too_padded(self, part: Slice, script: Script) -> bool:
        """Return whether the job sorts by length, which saves less padding on fewer samples."""
        if not part.records or part.is_of_a_loader or not any(s.is_sorted for s in script.sites):
            return False
        return part.how == "blocks" or script.padding > self.whole.padding + _MORE_PADDING

    def _to_its_end(self, part: Slice) -> Script | None:
        try:
            script = self.audit(part, _LEEWAY * self.seconds, True)
        except LaunchFailed as failure:
            if failure.cause != "crashed":
                raise
            return None  # the job needs all of that input
        return script if script.rows and not script.was_stopped else None
