"""Judges candidates in this process. They share their baseline's launches, as in a search."""

import contextlib
import sys

from outpace.job.command import Command
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Options
from outpace.workloads.session import Budget, open_session
from outpace.workloads.training.training import Training


class Quiet:
    def doing(self, activity):
        pass

    def done(self, line):
        pass


class Judging:
    def __init__(self, session, command, options):
        job = Job(command=command)
        context = session.begin("compare", job, options)
        self.job = job
        self.command = job.command
        self.run = context.run
        self.training = Training(context, job, Variant(job.launch), options)

    def __call__(self, more="", files=None, finalist=False):
        """Return the verdict on the job with `more` words or other `files`, and its checks."""
        candidate = Variant(Command.from_text(f"{self.command} {more}"), files or {})
        self.latest = candidate
        if finalist:
            verdict = self.training.verify_finalist(candidate, spare_seconds=0)
        else:
            verdict = self.training.verify(candidate)
        return verdict, {check.name: check for check in verdict.checks}


def session_in(folder, isolation="auto"):
    return open_session(folder, Quiet(), Budget(3600), isolation, lambda warning: False)


@contextlib.contextmanager
def judging(project, words, updates=8):
    with session_in(project.folder) as session:
        yield Judging(session, f"{sys.executable} {words}", Options(steps=updates))
