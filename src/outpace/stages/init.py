"""Stage 1: find out what the job is, and what may change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outpace.errors import OutpaceError
from outpace.files import write_whole
from outpace.job import discovery, yaml_file
from outpace.job.command import Command
from outpace.job.facts import Description
from outpace.job.spec import Job
from outpace.run.failures.failure import LaunchFailed
from outpace.units import count
from outpace.workloads.inference.detection import as_detected
from outpace.workloads.session import Session
from outpace.workloads.training.observing import facts_from
from outpace.workloads.workload import class_of

Work = Mapping[str, Any]
"""The section of `outpace.yaml` that the flags give, under its kind's name. Empty without any."""


@dataclass(frozen=True)
class Initialised:
    job: Job
    is_written: bool
    problem: OutpaceError | None
    """Why the job did not reach its first update."""


def init(session: Session, command: Command, force: bool, work: Work) -> Initialised:
    """Find out what the job is, and write `outpace.yaml`.

    If the job cannot run here, as on a login node, the file holds what its command shows.
    """
    path = session.project / yaml_file.NAME
    if path.exists() and not force:
        raise OutpaceError(
            f"{yaml_file.NAME} exists already.", "Edit it, or replace it with `init --force`."
        )
    problem = None
    try:
        job = _ask_the_job(session, command, Job().with_work(work), work)
    except LaunchFailed as failure:
        if failure.cause == "missing":
            raise
        problem = failure.as_error(1)
        parsed = Description.model_validate_json(failure.notes.get("description", "{}"))
        job = discovery.discover(facts_from(session.project, command, parsed)).with_work(work)
    # After a failure, write no empty file, and keep the user's own, which may be the better one.
    is_written = problem is None or (bool(job.settings or job.sections) and not path.exists())
    if is_written:
        write_whole(path, yaml_file.text(job).encode())
    return Initialised(job, is_written, problem)


def job_for(session: Session, command: Command | None, work: Work) -> Job:
    """Return the job in `outpace.yaml` if that is the one meant, else what `init` would write."""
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
        session.progress.done(
            f"{yaml_file.NAME} is for another command, so its settings are not used"
        )
    job = _ask_the_job(session, command, written, work)
    locks = written.locked
    held = {*locks.model, *locks.data, *locks.optimizer}
    free = {
        name
        for name, setting in job.settings.items()
        if setting.spelling not in held and not locks.holds(setting.file or "")
    }
    # Micro-batch and accumulation change together or not at all.
    locked = job.settings.keys() - free
    lost = {job.settings[name].leader for name in locked} | locked
    job.settings = discovery.without(job.settings, lost - {None})
    job.locked.files = locks.files
    job.timeout = written.timeout
    job.outputs = [*written.outputs, *job.outputs]
    job.tests = written.tests
    job.resume = written.resume or job.resume
    if "editable" in written.model_fields_set:
        job.editable = written.editable
    return job


def _ask_the_job(session: Session, command: Command, written: Job, work: Work) -> Job:
    def discovered(known: Job) -> Job:
        return class_of(known).discover(session, command, known).with_work(known.sections)

    job = as_detected(session, command, written, work, discovered)
    session.progress.done(
        f"found {count(len(job.settings), 'setting')}: {', '.join(job.settings) or 'none'}"
    )
    for name, reason in job.unreachable.items():
        session.progress.done(f"{name} is not searched: {reason}")
    return job
