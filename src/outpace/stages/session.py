"""What the measuring stages share: the folder's lock, its journal, a workspace and a deadline."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from outpace.errors import OutpaceError
from outpace.job import outputs, variant
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.layout import Layout
from outpace.job.spec import Job
from outpace.journal.records import Options, Setup
from outpace.journal.store import Journal, Run, open_journal
from outpace.run.failure import LaunchFailed
from outpace.run.workspace import Workspace, open_workspace
from outpace.workloads.context import Context, Progress
from outpace.workloads.training.plan import FEWEST_UPDATES


@dataclass(frozen=True)
class Session:
    journal: Journal
    workspace: Workspace
    progress: Progress
    deadline: float

    @property
    def project(self) -> Path:
        return self.workspace.project

    def protect_outputs(self, commands: list[Command], declared: list[str]) -> None:
        known = [Facts(Layout.of(self.project, command), Description()) for command in commands]
        for facts in known:
            outputs.refuse_remote(facts)
        self.workspace.allow_outputs([*declared, *(name for f in known for name in outputs.outside_folders(f))])

    def begin(self, kind: str, job: Job, options: Options, also: Sequence[Command] = ()) -> Context:
        """`also` holds further commands that the run will launch."""
        named = [name for command in (job.launch, *also) for name in Layout.of(self.project, command).sources([])]
        files = [setting.file for setting in job.settings.values() if setting.file]
        run = self.journal.start(kind)
        setup = Setup(
            job=job,
            options=options,
            isolation=self.workspace.isolation,
            outpace_version=metadata.version("outpace"),
            sources=variant.hashes(self.project, [*named, *job.editable, *files]),
        )
        run.put("setup", setup)
        return self.enter(run, also)

    def enter(self, run: Run, also: Sequence[Command] = ()) -> Context:
        job = run.require("setup", Setup).job
        self.protect_outputs([job.launch, *also], job.outputs)
        return Context(self.workspace, run, self.progress, self.deadline)


@contextlib.contextmanager
def open_session(
    project: Path, progress: Progress, seconds: float, isolation: str, consents: Callable[[str], bool]
) -> Iterator[Session]:
    deadline = time.monotonic() + seconds
    with open_journal(project, exclusive=True) as journal, open_workspace(project) as workspace:
        workspace.choose_isolation(isolation, consents)
        try:
            yield Session(journal, workspace, progress, deadline)
        except LaunchFailed as failure:  # a candidate's failure is a result, and never comes this far
            raise failure.as_error(FEWEST_UPDATES) from None


def changed_sources(project: Path, setup: Setup) -> list[str]:
    now = variant.hashes(project, list(setup.sources))
    return [name for name, digest in setup.sources.items() if now[name] != digest]


def require_unchanged(project: Path, setup: Setup) -> None:
    if changed := changed_sources(project, setup):
        raise OutpaceError(
            f"{', '.join(changed[:5])} changed since the measurement began.",
            "Restore that, or measure again with `outpace optimize`.",
        )
