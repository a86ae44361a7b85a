"""Chooses the part of a long job on which it is judged."""

from collections.abc import Callable

from outpace.run.failures.failure import LaunchFailed
from outpace.verify.inference.evidence import Script
from outpace.workloads.inference.plan import Slice

_FIRST_RECORDS = 4
_FEWEST_RECORDS = 16
_LEEWAY = 2.0


def choose(
    audit: Callable[[Slice, float], Script],
    data_files: Callable[[list[str]], Slice],
    seconds: float,
) -> tuple[Slice, Script]:
    """Return a slice that takes about `seconds` after start-up, and the baseline's audit on it.

    `audit` runs the baseline on a slice, and stops it after some seconds. A shorter input is
    preferred to stopping the job, since the job then reaches its end and writes its results.
    """
    whole = audit(Slice(), seconds)
    if not whole.was_stopped:
        return Slice(), whole

    def to_its_end(part: Slice) -> Script | None:
        try:
            script = audit(part, _LEEWAY * seconds)
        except LaunchFailed as failure:
            if failure.cause != "crashed":
                raise
            return None  # the job needs all of that input
        return script if script.rows and not script.was_stopped else None

    def fitted(everything: Slice) -> tuple[Slice, Script] | None:
        """Run a few records, and then as many as the time allows."""
        part = everything.model_copy(update={"records": _FIRST_RECORDS})
        if everything.all_records < _FEWEST_RECORDS or not (few := to_its_end(part)):
            return None
        fitting = _FIRST_RECORDS * (whole.rows + whole.steps) // (few.rows + few.steps)
        if _LEEWAY * fitting >= everything.all_records:
            part = Slice()  # the whole job is hardly longer
        elif fitting < 2 * _FIRST_RECORDS:
            return (part, few) if few.rows <= _LEEWAY * whole.rows else None
        else:
            part = part.model_copy(update={"records": fitting})
        script = to_its_end(part)
        return (part, script) if script else None

    data = data_files(whole.opened)
    if data.files and (found := fitted(data)):
        return found
    loaded = Slice(loader_samples=whole.loader_samples)
    if whole.loader_samples and (script := to_its_end(loaded)):
        return loaded, script
    if found := fitted(Slice(all_records=whole.longest_sequence)):
        return found
    return Slice(calls=whole.calls), whole
