"""Plans how a rehearsal shortens each side, so that both reach an event at the same update."""

import enum
from dataclasses import dataclass, replace
from pathlib import Path

from outpace.diagnose.recording import split
from outpace.job import training_loops
from outpace.job.variant import Variant
from outpace.probe.rehearsing.loops import MOST_SKIPPED_SAMPLES
from outpace.run.mode import Shortening
from outpace.verify.evidence import Audit
from outpace.workloads.training.plan import update_seconds

_SPAN_SECONDS = 1.0
_PROBE_SECONDS = 0.002
"""About what an audit adds to the shortest update."""
_SHORTEST_SPAN = 3
_LONGEST_SPAN = 160
_AFTER_A_JUMP = 4
_LONG_EPOCH = 100
_ENDLESS_EPOCH = 10_000_000
_FEWEST_EVALUATED = 64


class Caution(enum.IntEnum):
    """How much of the shortening is given up, since some jobs cannot bear it."""

    NONE = 0
    NO_JUMP = 1
    """The outermost loop does not jump, and evaluation runs in full."""
    WHOLE_EPOCHS = 2


@dataclass(frozen=True)
class Side:
    variant: Variant
    """The variant with its training loops wrapped."""
    shortening: Shortening


def sides(
    project: Path, variants: list[Variant], audits: list[Audit], caution: Caution
) -> list[Side]:
    """Return the baseline's side and the candidate's, from their audits."""
    seconds = update_seconds(audits[0].ranks[0]) + _PROBE_SECONDS
    span = min(max(round(_SPAN_SECONDS / seconds), _SHORTEST_SPAN), _LONGEST_SPAN)
    wrapped = [
        training_loops.wrapped(project, variant, _stack(audit))
        for variant, audit in zip(variants, audits, strict=True)
    ]
    loop_alike = wrapped[0].depth == wrapped[1].depth
    loaders = [_training_loader(audit) for audit in audits]
    cuts_epochs = caution < Caution.WHOLE_EPOCHS
    jumps = loop_alike and not caution
    samples = audits[0].ranks[0].updates[-1].batch.samples
    shared = Shortening(
        span=span,
        last_update=2 * (span + 1) + (_AFTER_A_JUMP if jumps and wrapped[0].depth else 0),
        jumps=jumps,
        ends_epochs=loop_alike and cuts_epochs and not all(loaders),
        most_evaluated=None if caution else max(_FEWEST_EVALUATED, 3 * span * samples),
    )
    if cuts_epochs and loaders[0] and loaders[1]:
        # An epoch outlasts the span, so that a job of one epoch has something left to resume.
        skipped = _skipped_batches(loaders[0], loaders[1], span + 2, samples)
    else:
        skipped = [{str(loader.batches): (0, 0)} if loader else {} for loader in loaders]
    return [
        Side(each.variant, replace(shared, skipped_batches=batches))
        for each, batches in zip(wrapped, skipped, strict=True)
    ]


def _stack(audit: Audit) -> list[tuple[str, int]]:
    """Return the job's own files and lines at its first step, outermost first."""
    places = [split(location)[:2] for location in reversed(audit.ranks[0].stack)]
    return [(name, line) for name, line in places if name in audit.sources]


@dataclass(frozen=True)
class _Loader:
    batches: int
    batches_an_update: int


def _training_loader(audit: Audit) -> _Loader | None:
    """Return the one DataLoader from which the job takes as many batches for each update."""
    fetched = [update.fetched for update in audit.ranks[0].updates[1:]]
    # An epoch's end may change one update's count.
    usual = max(fetched, key=fetched.count, default={})
    if len(usual) != 1 or 2 * fetched.count(usual) <= len(fetched):
        return None
    return _Loader(*next(iter(usual.items())))


def _skipped_batches(
    ours: _Loader, theirs: _Loader, kept: int, samples: int
) -> list[dict[str, tuple[int, int]]]:
    """Return for each side the batches without which an epoch has `kept` whole updates."""
    updates = ours.batches // ours.batches_an_update
    skipped = max(0, updates - kept) if updates < _ENDLESS_EPOCH else 0
    # Other batch sizes leave another remainder of an epoch, which a long epoch hardly notices.
    drops_the_rest = ours.batches_an_update != theirs.batches_an_update and updates >= _LONG_EPOCH
    drops_the_rest |= updates * samples > MOST_SKIPPED_SAMPLES
    found = []
    for side in (ours, theirs):
        each = side.batches_an_update
        if skipped and drops_the_rest:
            found.append({str(side.batches): (kept * each, side.batches)})
        else:
            first = (kept - 2) * each
            found.append({str(side.batches): (first, min(first + skipped * each, side.batches))})
    return found
