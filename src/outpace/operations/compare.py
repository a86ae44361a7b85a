"""Judges any change: two commands, or one command at two git revisions."""

from typing import Any

from outpace.job import git, variant, yaml_file
from outpace.job.command import Command
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal import tables
from outpace.journal.records import Change, Options, Outcome
from outpace.journal.store import Run
from outpace.verify.verdict import Verdict
from outpace.workloads.inference.detection import as_detected
from outpace.workloads.session import Session
from outpace.workloads.workload import class_of


def at_revision(session: Session, command: Command, revision: str | None) -> Variant:
    return Variant(command, git.differences_from(session.project, revision) if revision else {})


def compare(
    session: Session,
    baseline: Variant,
    candidate: Variant,
    given: dict[str, Any],
    work: dict[str, Any],
    checks_only: bool,
) -> Run:
    """Check the candidate against the baseline, time both, and store the outcome in a new run."""
    written = yaml_file.of_project(session.project)
    job = written.with_work(work).model_copy(
        update={"command": baseline.command.text(), "settings": {}}
    )

    def judged(known: Job) -> Run:
        return _compare(session, known, baseline, candidate, given, checks_only)

    return as_detected(session, baseline.command, job, work, judged)


def _compare(
    session: Session,
    job: Job,
    baseline: Variant,
    candidate: Variant,
    given: dict[str, Any],
    checks_only: bool,
) -> Run:
    options = Options.of(job, given)
    context = session.begin("compare", job, options, also=[candidate.command])
    workload = class_of(job)(context, job, baseline, options)
    verdict = workload.verify_finalist(
        candidate, spare_seconds=0.0 if checks_only else context.seconds_left / 2
    )
    outcome = _outcome(session, verdict, baseline, candidate)
    # A score's one check needs the pairs of seeds, so they run even with `checks_only`.
    if job.metric or (not checks_only and verdict.result in ("same", "unproven")):
        confirmation = workload.confirm(candidate)
        outcome = _outcome(session, confirmation.verdict, baseline, candidate)
        outcome.score = confirmation.score
        if outcome.result in ("same", "unproven"):  # a wrong result has no speedup
            outcome.speedup = confirmation.speedup
            outcome.measurement = confirmation.measurement
            untimed = job.metric and job.metric.objective == "score"
            if confirmation.speedup:
                outcome.speed = confirmation.speedup.speed
            else:
                outcome.speed = None if untimed else "inconclusive"
        if not confirmation.settled and outcome.result != "failed":
            outcome.complete = False
            outcome.notes.append(
                "The time ran out before the answer was clear. Raise `--time` for more pairs."
            )
    if outcome.result == "different":
        outcome.notes += filter(None, [workload.departure(candidate)])
        if options.allow == "quality" and not job.metric:
            outcome.notes.append(
                "Whether another recipe is no worse takes a score: name it with `--metric`."
            )
    outcome.machine = workload.machine
    context.run.put(tables.OUTCOME, outcome)
    return context.run


def _outcome(session: Session, verdict: Verdict, baseline: Variant, candidate: Variant) -> Outcome:
    names = sorted({*baseline.files, *candidate.files})
    changed = [
        name for name in names if baseline.files.get(name, 0) != candidate.files.get(name, 0)
    ]
    changes = [Change(kind="patch", name=name, file=name) for name in changed]
    if baseline.command != candidate.command:
        changes.append(
            Change(name="command", before=baseline.command.text(), after=candidate.command.text())
        )
    return Outcome(
        **dict(verdict),
        changes=changes,
        command=candidate.command.text(),
        patch=variant.diff(session.project, baseline, candidate),
    )
