"""Chooses the part of a long job on which it is judged."""

from collections.abc import Callable

from outpace.run.failures.failure import LaunchFailed
from outpace.verify.inference.evidence import Script
from outpace.workloads.inference.plan import Slice

_FIRST_RECORDS = 8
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

    shorter = []
    data = data_files(whole.opened)
    if data.files and (few := to_its_end(data.model_copy(update={"records": _FIRST_RECORDS}))):
        fitting = _FIRST_RECORDS * (whole.rows + whole.steps) // (few.rows + few.steps)
        if fitting <= _FIRST_RECORDS:
            return data.model_copy(update={"records": _FIRST_RECORDS}), few
        if fitting < data.all_records:
            shorter.append(data.model_copy(update={"records": fitting}))
    if whole.loader_samples:
        shorter.append(Slice(loader_samples=whole.loader_samples))
    for part in shorter:
        if script := to_its_end(part):
            return part, script
    return Slice(calls=whole.calls), whole
