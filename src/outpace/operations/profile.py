"""`outpace profile`: where a job's time goes, by itself or beside a change to it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from outpace.diagnose.finding import ranked
from outpace.diagnose.profile import Microbenchmark, Profile
from outpace.engine import gate, sealing
from outpace.engine.tunables import Tunables
from outpace.errors import OutpaceError
from outpace.job import yaml_file
from outpace.job.command import Command
from outpace.job.patch import Patch
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal import tables
from outpace.journal.records import Options
from outpace.journal.store import STATE
from outpace.patches.author import Draft
from outpace.patches.replies import Refused
from outpace.workloads.session import Session
from outpace.workloads.training.training import Training


@dataclass
class Profiled:
    profile: Profile | None = None
    trace: Path | None = None
    microbenchmarks: list[Microbenchmark] = field(default_factory=list)
    """The module's timings. With a change there are two: before it, then after it."""
    agrees: bool | None = None
    """Whether no module departs in the first update. None without a change."""


def profile(
    session: Session,
    command: Command | None,
    against: Command | None,
    draft: Draft | None,
    module: str | None,
    trusted: bool,
) -> Profiled:
    job, options = _known_job(session, command)
    if job.kind != "training":
        raise OutpaceError(
            f"`profile` is for training, and this is {job.kind} work.", "See `outpace doctor`."
        )
    context = session.begin("profile", job, options, also=[against] if against else [])
    baseline = Variant(against or job.launch)
    training = Training(context, job, baseline, options)
    subject = Variant(job.launch)
    if draft:
        job.editable = job.editable or sorted(training.baseline_audit.sources)
        tunables = Tunables(
            session.project, job, options, [], sealing.require_seal(session.workspace, trusted)
        )
        try:
            patch = gate.gated(
                tunables, Patch(name="given", title="", author="agent", edits=[]), draft, [[]]
            )
        except Refused as refusal:
            raise OutpaceError(f"The patch is refused: {refusal}.", "Correct it.") from None
        subject = replace(tunables, patches=[patch]).variant({patch.key: True})
        baseline = replace(baseline, sealed=subject.sealed)
    sides = [baseline, subject] if draft or against else [subject]
    found = Profiled()
    if module:
        found.microbenchmarks = [training.microbenchmark(side, module) for side in sides]
        return found
    trace = session.project / STATE / "runs" / str(context.run.id) / "trace.json"
    found.profile = training.profile(subject, trace)[0]
    found.trace = trace if trace.exists() else None
    if len(sides) > 1:
        departure = training.first_departure(subject)
        found.profile.findings = ranked([*filter(None, [departure]), *found.profile.findings])
        found.agrees = departure is None
    return found


def _known_job(session: Session, command: Command | None) -> tuple[Job, Options]:
    """Return the job of the latest search, or else of `outpace.yaml`, without any launch."""
    job = yaml_file.of_project(session.project)
    run = session.journal.latest("optimize")
    setup = run and run.require(tables.SETUP)
    if setup and (command or (job.launch if job.command else setup.job.launch)) == setup.job.launch:
        return setup.job, Options(restrictions=setup.options.restrictions)
    if command is None and not job.command:
        raise OutpaceError(
            "No command was given.", "Put it after `--`, as in: outpace profile -- python train.py"
        )
    return job.model_copy(update={"command": command.text() if command else job.command}), Options()
