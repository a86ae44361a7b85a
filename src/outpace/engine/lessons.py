"""Keeps what a written patch showed as a pattern, for later jobs' prompts."""

import contextlib

from outpace import clock
from outpace.engine.tunables import Tunables
from outpace.errors import OutpaceError
from outpace.journal import tables
from outpace.journal.records import Note, Outcome
from outpace.journal.store import Run
from outpace.patches import patterns
from outpace.patches.models.model import Model, NoAnswer

_LESSON_SECONDS = 60.0


def keep_what_worked(run: Run, tunables: Tunables, outcome: Outcome, model: Model | None) -> None:
    """Store a pattern for each written patch that clearly gave part of a confirmed gain.

    A pattern holds no code.
    """
    helped = {
        change.key
        for change in outcome.changes
        if (change.gain_low or 0) > 1 or len(outcome.changes) == 1 or run.has(tables.COURSE)
    }
    for patch in tunables.patches:
        if (
            patch.author == "rewrite"
            or patch.key not in helped
            or run.get(tables.LESSONS, patch.name)
        ):
            continue
        learnt = []
        if model:
            model.deadline = clock.now() + _LESSON_SECONDS
            with contextlib.suppress(NoAnswer):
                diff = tunables.diff(patch)
                learnt = list(patterns.distil(model, diff, "a verified patch", is_patch=True))[:1]
        profile = run.get(tables.PROFILE)
        findings = profile.findings if profile else []
        for pattern in learnt or patterns.from_its_author(patch, findings):
            with contextlib.suppress(OutpaceError):
                patterns.store(pattern)
                run.put(tables.LESSONS, Note(text=pattern.key), patch.name)
