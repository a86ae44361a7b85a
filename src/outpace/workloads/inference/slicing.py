"""Chooses the part of a long job on which it is judged."""

from collections.abc import Callable

from outpace.run.failures.failure import LaunchFailed
from outpace.verify.inference.evidence import Script
from outpace.workloads.inference.plan import Slice

_FIRST_RECORDS = 4
_FEWEST_RECORDS = 16
_LEEWAY = 2.0


def choose(
    audit: Callable[[Slice, float, bool], Script],
    data_files: Callable[[list[str]], Slice],
    seconds: float,
) -> tuple[Slice, Script]:
    """Return a slice that takes about `seconds` after start-up, and the baseline's audit on it.

    `audit` runs the baseline on a slice, and stops it after some seconds, if need be inside a call.
    A shorter input is preferred to stopping the job, which then reaches its end and writes results.
    """
    whole = audit(Slice(), seconds, True)
    if not whole.was_stopped:
        return Slice(), whole

    def to_its_end(part: Slice) -> Script | None:
        try:
            script = audit(part, _LEEWAY * seconds, True)
        except LaunchFailed as failure:
            if failure.cause != "crashed":
                raise
            return None  # the job needs all of that input
        return script if script.rows and not script.was_stopped else None

    def fitted(total: int, first: Callable[[int], Slice]) -> tuple[Slice, Script] | None:
        """Run a few of the `total` records, and then as many as the time allows."""
        part = first(_FIRST_RECORDS)
        if total < _FEWEST_RECORDS or not (script := to_its_end(part)):
            return None
        if whole.calls:
            ratio = (whole.rows + whole.steps) / (script.rows + script.steps)
        else:
            ratio = seconds / (script.seconds - script.startup_seconds)
        fitting = int(_FIRST_RECORDS * ratio)
        if fitting >= 2 * _FIRST_RECORDS:
            part = Slice() if _LEEWAY * fitting >= total else first(fitting)
            script = to_its_end(part)
        elif script.rows > _LEEWAY * whole.rows + whole.unfinished_rows:
            return None
        if script and part.described and script.rows < whole.unfinished_rows:
            part.larger_batch = whole.unfinished_rows
        return (part, script) if script else None

    data = data_files(whole.opened)
    if found := fitted(data.all_records, lambda n: data.model_copy(update={"records": n})):
        return found
    if whole.unfinished_rows:
        if found := fitted(whole.loader_samples, lambda n: Slice(loader_samples=n)):
            return found
    elif whole.loader_samples:
        loaded = Slice(loader_samples=whole.loader_samples)
        if script := to_its_end(loaded):
            return loaded, script
    items = whole.longest_sequence
    if found := fitted(items, lambda n: Slice(all_records=items, records=n)):
        return found
    last = audit(Slice(), seconds, False) if whole.unfinished_rows else whole
    return Slice(calls=last.calls if last.was_stopped else 0), last
