"""The whole story: init, doctor, search, report."""

from typing import Any

from outpace.errors import OutpaceError
from outpace.job.command import Command
from outpace.journal.records import Options, Setup, Usage
from outpace.journal.store import STATE, Run
from outpace.patches.models.model import Model
from outpace.stages.doctor import doctor
from outpace.stages.init import Work, job_for
from outpace.stages.instruct import instruct
from outpace.stages.search import search
from outpace.stages.session import Session, changed_sources, require_unchanged
from outpace.stages.submission import require_seal
from outpace.workloads.context import Context
from outpace.workloads.metric.runs import hidden_paths

Given = dict[str, Any]
"""The options that the user typed. On a resume, the others stay as they were."""


def optimize(
    session: Session, command: Command | None, given: Given, work: Work, resume: bool, instruction: str | None
) -> Run:
    if resume and (run := session.journal.latest("optimize")) and run.keys("course"):
        raise OutpaceError("The latest run is one of `evolve`.", "Go on with `outpace evolve --resume`.")
    return _finish(*begun(session, command, given, work, resume), instruction)


def begun(
    session: Session, command: Command | None, given: Given, work: Work, resume: bool
) -> tuple[Context, Model | None]:
    model = _checked_model(session, given, session.journal.latest("optimize") if resume else None)
    if resume and (context := _resumed(session, command, given, work)):
        return context, model
    job = job_for(session, command, work)
    return session.begin("optimize", job, Options.of(job, given)), model


def search_after_doctor(session: Session, given: Given, instruction: str | None) -> Run:
    """Take over the doctor's measurements, if they are of this very job and nothing was tried yet."""
    model = _checked_model(session, given, None)
    job, run = job_for(session, None, {}), session.journal.latest("optimize")
    setup = run and run.require("setup", Setup)
    fresh = run and run.keys("diagnosis") and not run.keys("trial") and not run.keys("outcome")
    if run and setup and fresh and setup.job == job and not changed_sources(session.project, setup):
        return _finish(_continued(session, run, given), model, instruction)
    return _finish(session.begin("optimize", job, Options.of(job, given)), model, instruction)


def _finish(context: Context, model: Model | None, instruction: str | None) -> Run:
    model = model_of(context, model)
    instruct(context, instruction, model)
    search(context, *doctor(context), model)
    return context.run


def latest(session: Session, given: Given) -> Context:
    run = session.journal.latest("optimize")
    if run is None:
        raise OutpaceError("No run has begun in this folder.", "Begin one with `outpace doctor -- COMMAND`.")
    require_unchanged(session.project, run.require("setup", Setup))
    return _continued(session, run, given)


def _checked_model(session: Session, given: Given, resumed: Run | None) -> Model | None:
    """Before any launch, so that a wrong key or a missing sandbox costs none."""
    if "model" not in given:
        return None
    earlier = resumed.require("setup", Setup).options if resumed else Options()
    given["model"] = earlier.model.updated(given["model"])
    if not given["model"].name:
        raise OutpaceError("The model's options need --model.", "Name one, or leave them out.")
    if given["model"].patches and not require_seal(
        session.workspace, given.get("trust_patches", earlier.trust_patches)
    ):
        given["trust_patches"] = True
    session.progress.doing("checking the model")
    model = Model(given["model"], session.deadline)
    model.require_access()
    return model


def model_of(context: Context, checked: Model | None = None) -> Model | None:
    """The one that was named for this run, whose budgets hold over all its sittings."""
    setup = context.run.require("setup", Setup)
    options = setup.options.model
    if not options.name:
        return None
    model = checked or Model(options, context.deadline)
    workspace = context.workspace
    if hidden := hidden_paths(workspace.project, setup.job.metric):
        model.hide([*hidden, workspace.scratch, workspace.project / STATE], workspace.isolation)
    model.book_to(context.run.get("usage", Usage), lambda usage: context.run.put("usage", usage))
    return model


def _resumed(session: Session, command: Command | None, given: Given, work: Work) -> Context | None:
    run = session.journal.latest("optimize")
    if run is None:
        session.progress.done("there is no run to resume, so a new one starts")
        return None
    setup = run.require("setup", Setup)
    if command is not None and command != setup.job.launch:
        raise OutpaceError(f"The run to resume is of another command: {setup.job.command}", "Leave --resume out.")
    if setup.job.with_work(work) != setup.job:
        raise OutpaceError(
            f"The run to resume has other flags for its {setup.job.kind} work.", "Leave those out, or --resume."
        )
    context = latest(session, given)
    session.progress.done(f"resuming run {run.id}, with {len(run.keys('trial'))} of its trials finished")
    return context


def _continued(session: Session, run: Run, given: Given) -> Context:
    context, setup = session.enter(run), run.require("setup", Setup)
    setup.options = setup.options.model_copy(update=given).narrowed()
    if setup.isolation != "copy":  # the report names the weakest that was in force
        setup.isolation = session.workspace.isolation
    run.put("setup", setup)
    return context
