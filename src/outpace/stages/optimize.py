"""The stages in order: init, doctor and search. The command then writes the report."""

from typing import Any

from outpace.engine.engine import Engine
from outpace.engine.instruct import instruct
from outpace.engine.sealing import require_seal
from outpace.errors import OutpaceError
from outpace.job.command import Command
from outpace.job.locks import Locks
from outpace.journal import tables
from outpace.journal.records import Options
from outpace.journal.store import STATE, Run
from outpace.patches.models.model import Model
from outpace.stages.doctor import doctor
from outpace.stages.init import Work, job_for
from outpace.stages.search import search
from outpace.workloads.context import Context
from outpace.workloads.metric.runs import hidden_paths
from outpace.workloads.session import Session, changed_sources, require_unchanged

Given = dict[str, Any]
"""The options that the user typed. On a resume, the others stay as they were."""


def optimize(
    session: Session, command: Command | None, given: Given, work: Work, resume: bool, locks: Locks
) -> Run:
    """Search for a faster version of the job, and return the run that holds the outcome."""
    if resume and (run := session.journal.latest("optimize")) and run.has(tables.COURSE):
        raise OutpaceError(
            "The latest run is one of `evolve`.", "Go on with `outpace evolve --resume`."
        )
    return _finish(*begun(session, command, given, work, resume), locks)


def begun(
    session: Session, command: Command | None, given: Given, work: Work, resume: bool
) -> tuple[Context, Model | None]:
    """Begin or resume a run. Return its context, and the model if its options were typed."""
    model = _checked_model(session, given, session.journal.latest("optimize") if resume else None)
    if resume and (context := _resumed(session, command, given, work)):
        return context, model
    job = job_for(session, command, work)
    return session.begin("optimize", job, Options.of(job, given)), model


def search_after_doctor(session: Session, given: Given, locks: Locks) -> Run:
    """Search the job in `outpace.yaml`.

    The doctor's measurements are reused if they are of this very job and nothing was tried yet.
    """
    model = _checked_model(session, given, None)
    job = job_for(session, None, {})
    run = session.journal.latest("optimize")
    setup = run and run.require(tables.SETUP)
    fresh = (
        run
        and run.has(tables.DIAGNOSIS)
        and not run.has(tables.TRIALS)
        and not run.has(tables.OUTCOME)
    )
    if run and setup and fresh and setup.job == job and not changed_sources(session.project, setup):
        return _finish(_continued(session, run, given), model, locks)
    return _finish(session.begin("optimize", job, Options.of(job, given)), model, locks)


def _finish(context: Context, model: Model | None, locks: Locks) -> Run:
    model = model_of(context, model)
    instruct(context, locks, model)
    search(Engine(context, *doctor(context)), model)
    return context.run


def latest(session: Session, given: Given) -> Context:
    """Continue the latest run with the given options. Raise if its sources have changed."""
    run = session.journal.latest("optimize")
    if run is None:
        raise OutpaceError(
            "No run has begun in this folder.", "Begin one with `outpace doctor -- COMMAND`."
        )
    require_unchanged(session.project, run.require(tables.SETUP))
    return _continued(session, run, given)


def _checked_model(session: Session, given: Given, resumed: Run | None) -> Model | None:
    """Return the model that the typed options name, after checking that it can be used.

    This comes before any launch, so that a wrong key or a missing sandbox wastes none. It also
    completes `given` with the earlier model options and any consent to run unsealed.
    """
    if "model" not in given:
        return None
    earlier = resumed.require(tables.SETUP).options if resumed else Options()
    given["model"] = earlier.model.updated(given["model"])
    if not given["model"].name:
        raise OutpaceError("The model's options need --model.", "Name one, or leave them out.")
    trusted = given.get("trust_patches", earlier.trust_patches)
    if given["model"].patches and not require_seal(session.workspace, trusted):
        given["trust_patches"] = True
    session.progress.doing("checking the model")
    model = Model(given["model"], session.deadline)
    model.require_access()
    return model


def model_of(context: Context, checked: Model | None = None) -> Model | None:
    """Return the run's model, if it has one. Its budgets hold over all the run's invocations."""
    setup = context.run.require(tables.SETUP)
    options = setup.options.model
    if not options.name:
        return None
    model = checked or Model(options, context.deadline)
    workspace = context.workspace
    if hidden := hidden_paths(workspace.project, setup.job.metric):
        model.hide([*hidden, workspace.scratch, workspace.project / STATE], workspace.isolation)
    model.book_to(context.run.get(tables.USAGE), lambda usage: context.run.put(tables.USAGE, usage))
    return model


def _resumed(session: Session, command: Command | None, given: Given, work: Work) -> Context | None:
    run = session.journal.latest("optimize")
    if run is None:
        session.progress.done("there is no run to resume, so a new one starts")
        return None
    setup = run.require(tables.SETUP)
    if command is not None and command != setup.job.launch:
        raise OutpaceError(
            f"The run to resume is of another command: {setup.job.command}", "Leave --resume out."
        )
    if setup.job.with_work(work) != setup.job:
        raise OutpaceError(
            f"The run to resume has other flags for its {setup.job.kind} work.",
            "Leave those out, or --resume.",
        )
    context = latest(session, given)
    session.progress.done(
        f"resuming run {run.id}, with {len(run.keys(tables.TRIALS))} of its trials finished"
    )
    return context


def _continued(session: Session, run: Run, given: Given) -> Context:
    context = session.enter(run)
    setup = run.require(tables.SETUP)
    setup.options = setup.options.model_copy(update=given).narrowed()
    if setup.isolation != "copy":  # the report names the weakest that was in force
        setup.isolation = session.workspace.isolation
    run.put(tables.SETUP, setup)
    return context
