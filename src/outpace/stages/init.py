"""Stage 1: find out what the job is, and what may change."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from outpace.errors import OutpaceError
from outpace.files import write_whole
from outpace.job import discovery, outputs, servers, yaml_file
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.layout import Layout
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.run.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.stages.session import Session
from outpace.units import count, parse_seconds
from outpace.workloads.context import despite_lost_nodes
from outpace.workloads.metric.runs import evaluators_files
from outpace.workloads.serving.serving import DRIVER
from outpace.workloads.training import audits

Work = Mapping[str, Any]
"""The section for another kind of work that flags gave."""


@dataclass(frozen=True)
class Outcome:
    job: Job
    is_written: bool
    problem: OutpaceError | None
    """Why the job did not reach its first update."""


def init(session: Session, command: Command, force: bool, work: Work) -> Outcome:
    """Write `outpace.yaml`. A job that cannot run here, on a login node say, gets what its command shows."""
    path = session.project / yaml_file.NAME
    if path.exists() and not force:
        raise OutpaceError(f"{yaml_file.NAME} exists already.", "Edit it, or replace it with `init --force`.")
    problem = None
    try:
        job = _ask_the_job(session, command, Job().with_work(work))
    except LaunchFailed as failure:
        if failure.cause == "missing":
            raise
        problem = failure.as_error(1)
        parsed = Description.model_validate_json(failure.notes.get("description", "{}"))
        job = discovery.discover(_facts(session, command, parsed)).with_work(work)
    # After a failure, a file with nothing in it helps nobody, and the user's own may be the better one.
    is_written = problem is None or (bool(job.settings or work) and not path.exists())
    if is_written:
        write_whole(path, yaml_file.text(job).encode())
    return Outcome(job, is_written, problem)


def job_for(session: Session, command: Command | None, work: Work) -> Job:
    """The job in `outpace.yaml` if that is the one meant, else what `init` would write."""
    written = yaml_file.of_project(session.project).with_work(work)
    if command is None and not written.command:
        raise OutpaceError(
            f"No command was given, and no {yaml_file.NAME} here has one.",
            "Put it after `--`, as in: outpace optimize -- python train.py",
        )
    if command is None or (written.command and written.launch == command):
        return written
    if written.settings and not written.command:
        return written.model_copy(update={"command": command.text()})
    if written.command:
        session.progress.done(f"{yaml_file.NAME} is for another command, so its settings are not used")
    job = _ask_the_job(session, command, written)
    locks = written.locked
    held = {*locks.model, *locks.data, *locks.optimizer}
    free = {n: s for n, s in job.settings.items() if s.spelling not in held and not locks.holds(s.file or "")}
    # Micro-batch and accumulation change together or not at all.
    lost = {s.leader for n, s in job.settings.items() if n not in free} | (job.settings.keys() - free.keys())
    job.settings = discovery.without(job.settings, lost - {None})
    job.locked.files, job.timeout, job.outputs = (locks.files, written.timeout, [*written.outputs, *job.outputs])
    job.tests, job.resume = written.tests, written.resume or job.resume
    if "editable" in written.model_fields_set:
        job.editable = written.editable
    return job


def facts_of(session: Session, command: Command, written: Job) -> Facts:
    session.prepare([command], written.outputs)
    session.progress.doing("running the job to its first update")
    limits = Limits(parse_seconds(written.timeout), session.deadline)
    description = despite_lost_nodes(
        lambda: audits.describe(session.places.current, Variant(_with_a_seed(command)), limits)
    )
    facts = _facts(session, command, description)
    outputs.refuse_remote(facts)
    return facts


def _with_a_seed(command: Command) -> Command:
    def filled(text: str) -> str:
        return text.replace("{seed}", "0").replace("{seconds}", "60")

    variables = {name: filled(value) for name, value in command.environment.items()}
    return Command(words=tuple(map(filled, command.words)), environment=variables)


def _of_training(session: Session, command: Command, written: Job) -> Job:
    return discovery.discover(facts_of(session, command, written))


def _of_a_function(session: Session, command: Command, written: Job) -> Job:
    layout = Layout.of(session.project, command)
    return Job(command=command.text(), editable=layout.files(layout.words, (".py",)))


def _of_a_server(session: Session, command: Command, written: Job) -> Job:
    session.prepare([command], written.outputs)
    session.progress.doing("asking the server what it accepts")
    facts, limits = _facts(session, command, Description()), Limits(parse_seconds(written.timeout), session.deadline)
    with Launch(session.places.current, Variant(command), DRIVER, limits) as launch:
        launch.advance(1)
        usage = launch.ask("usage")[0]["text"]
    job = _of_a_function(session, command, written)
    return job.model_copy(update={"settings": servers.settings(facts, usage)})


def _of_a_scored_run(session: Session, command: Command, written: Job) -> Job:
    """It need not be a torch job. Its evaluator is never open to change."""
    try:
        job = _of_training(session, command, written)
    except LaunchFailed as failure:
        if failure.cause not in ("ended", "unseen"):
            raise
        job = _of_a_function(session, command, written)
    hidden = evaluators_files(session.project, written.metric)
    return job.model_copy(update={"editable": [name for name in job.editable if session.project / name not in hidden]})


_FINDERS = {"training": _of_training, "serving": _of_a_server, "function": _of_a_function, "metric": _of_a_scored_run}


def _facts(session: Session, command: Command, description: Description) -> Facts:
    entry = PurePath(description.arguments[0]).name if description.arguments else None
    return Facts(Layout.of(session.project, command, entry), description)


def _ask_the_job(session: Session, command: Command, written: Job) -> Job:
    job = _FINDERS[written.kind](session, command, written)
    job = job.model_copy(update={"serving": written.serving, "function": written.function, "metric": written.metric})
    session.progress.done(f"found {count(len(job.settings), 'setting')}: {', '.join(job.settings) or 'none'}")
    for name, reason in job.unreachable.items():
        session.progress.done(f"{name} is not searched: {reason}")
    return job
