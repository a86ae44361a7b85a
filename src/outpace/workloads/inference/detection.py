"""Tells an inference script from a training job, by how a launch as a training job ends."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from outpace.job import layout
from outpace.job.command import Command
from outpace.job.layout import Layout
from outpace.job.spec import Job
from outpace.run.failures.failure import LaunchFailed
from outpace.workloads.session import Session

Found = TypeVar("Found")

_TRAINS = re.compile(r"\.backward\(|\.fit\(|\.train\(\)|\boptim(izer)?\b|\btrain\w*\(")


def as_detected(
    session: Session,
    command: Command,
    job: Job,
    work: Mapping[str, Any],
    attempt: Callable[[Job], Found],
) -> Found:
    """Return `attempt(job)`. If no kind was named and the job only runs models, try it as such."""
    if job.kind != "training" or work:
        return attempt(job)
    try:
        with _ending_early(session, command):
            return attempt(job)
    except LaunchFailed as failure:
        notes = failure.notes
        has_trained = failure.updates or notes.keys() & {"backward", "updated_before"}
        if has_trained or "model" not in notes or failure.cause not in ("ended", "unseen", "probe"):
            raise
    session.progress.done("the job runs a model and trains none, so it is judged as inference")
    return attempt(job.with_work({"inference": {}}))


@contextlib.contextmanager
def _ending_early(session: Session, command: Command) -> Iterator[None]:
    """Let a launch end once it has run a model for some seconds without making an optimizer.

    A script that mentions training may evaluate first, so it is waited for.
    """
    found = Layout.of(session.project, command)
    scripts = [name for name in found.sources([]) if name.endswith(".py")]
    texts = [command.text(), *(layout.read_text(session.project / name) for name in scripts)]
    session.workspace.may_only_infer = not any(map(_TRAINS.search, texts))
    try:
        yield
    finally:
        session.workspace.may_only_infer = False
