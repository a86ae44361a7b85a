"""Launches a rehearsal: a shortened run to the job's end, then a restart from a checkpoint."""

import shlex
from dataclasses import replace

from outpace.job.variant import Variant
from outpace.probe.settings.lines import MARKS
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.run.mode import Mode
from outpace.run.places.place import Place
from outpace.verify.checks.late import shortened
from outpace.verify.evidence import Audit, Rehearsal
from outpace.verify.pipelines import joined
from outpace.workloads.training.audits import as_far_as_it_goes, as_it_ended, collect

_UPDATES_TO_END = 3
"""A job that makes this many updates after its loops were told to end is left there."""
_RESUMED_UPDATES = 2


def rehearse(
    place: Place, variant: Variant, limits: Limits, mode: Mode, resume_words: str | None
) -> Rehearsal:
    """Return the variant's rehearsal. It is not resumed if `resume_words` is None."""
    assert mode.rehearse is not None
    last = mode.rehearse.last_update
    with Launch(place, variant, mode, limits) as launch:
        found = _attempt(launch, last, last + _UPDATES_TO_END)
        groups = range(len(mode.watched_lines))
        found.ran = [number for number in groups if launch.read(f"{MARKS}/{number}") is not None]
        if resume_words is None or found.early.failure:
            return found
        # A job that has ended by itself has nothing left to do after its last checkpoint.
        if shortened(found.early).stopped or not found.early.has_ended:
            found.resumed = _resumed(launch, variant, mode, found.early, resume_words)
    updates = list(enumerate(found.early.batches_by_update()[:-1], 1))[1:]
    saving = next((number for number, batches in updates if any(b.saves for b in batches)), None)
    if saving and not (found.resumed and found.resumed.length):
        mode = replace(mode, watched_lines=())
        with Launch(place, variant, mode, limits) as launch:
            early = _attempt(launch, min(saving + 1, found.early.length)).early
            found.resumed = _resumed(launch, variant, mode, early, resume_words)
    return found


def _resumed(
    launch: Launch, variant: Variant, mode: Mode, early: Audit, words: str
) -> Audit | None:
    saves = [save for batch in early.all_batches() for save in batch.saves]
    if not saves:
        return None
    command = variant.command.model_copy(
        update={"words": (*variant.command.words, *shlex.split(words))}
    )
    largest = max(reversed(saves), key=lambda save: save.values)
    mode = replace(mode, watched_lines=(), resume_from=None if words else largest.path)
    launch.restart(replace(variant, command=command), mode)
    found = _attempt(launch, _RESUMED_UPDATES)
    return Audit(failure=found.crash) if found.crash else found.early


def _attempt(launch: Launch, *gates: int) -> Rehearsal:
    """Run the job through these updates, or as far as it goes."""
    audit = None
    try:
        audit = collect(launch, 1)
        for gate in gates:
            audit = as_far_as_it_goes(launch, audit, gate)
            if launch.update < gate:
                break
    except LaunchFailed as failure:
        if failure.was_cut_short:
            raise
        if audit is None:
            return Rehearsal(early=Audit(failure=failure.summary))
        return Rehearsal(early=joined(as_it_ended(launch, audit)), crash=failure.summary)
    return Rehearsal(early=joined(audit))
