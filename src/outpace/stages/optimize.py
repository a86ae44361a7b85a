"""The whole story: init, doctor, search, report."""

from typing import Any

from outpace.errors import OutpaceError
from outpace.job.command import Command
from outpace.journal.records import Options, Setup
from outpace.journal.store import Run
from outpace.stages.doctor import doctor
from outpace.stages.init import job_for
from outpace.stages.search import search
from outpace.stages.session import Session, changed_sources, require_unchanged
from outpace.workloads.context import Context


def optimize(session: Session, command: Command | None, given: dict[str, Any], resume: bool) -> Run:
    """`given` holds the options that the user typed. On a resume, the others stay as they were."""
    context = _resumed(session, command, given) if resume else None
    context = context or session.begin("optimize", job_for(session, command), Options(**given))
    search(context, *doctor(context))
    return context.run


def search_after_doctor(session: Session, given: dict[str, Any]) -> Run:
    """Take over the doctor's measurements, if they are of this very job and nothing was tried yet."""
    job, run = job_for(session, None), session.journal.latest("optimize")
    setup = run and run.require("setup", Setup)
    fresh = run and run.keys("diagnosis") and not run.keys("trial") and not run.keys("outcome")
    if run and setup and fresh and setup.job == job and not changed_sources(session.project, setup):
        context = _continued(session, run, given)
    else:
        context = session.begin("optimize", job, Options(**given))
    search(context, *doctor(context))
    return context.run


def _resumed(session: Session, command: Command | None, given: dict[str, Any]) -> Context | None:
    run = session.journal.latest("optimize")
    if run is None:
        session.progress.done("there is no run to resume, so a new one starts")
        return None
    setup = run.require("setup", Setup)
    if command is not None and command != setup.job.launch:
        raise OutpaceError(f"The run to resume is of another command: {setup.job.command}", "Leave --resume out.")
    require_unchanged(session.project, setup)
    session.progress.done(f"resuming run {run.id}, with {len(run.keys('trial'))} of its trials finished")
    return _continued(session, run, given)


def _continued(session: Session, run: Run, given: dict[str, Any]) -> Context:
    setup = run.require("setup", Setup)
    setup.options = setup.options.model_copy(update=given)
    if setup.isolation != "copy":  # the report names the weakest that was in force
        setup.isolation = session.workspace.isolation
    run.put("setup", setup)
    return session.enter(run)
