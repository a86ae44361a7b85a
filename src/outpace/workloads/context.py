"""What every workload runs with: a workspace, a journal, a clock, and someone to tell."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from outpace.journal.records import Cost
from outpace.journal.store import Run
from outpace.run.workspace import Workspace


class Progress(Protocol):
    def doing(self, activity: str) -> None: ...

    def done(self, line: str) -> None: ...

    def expect(self, seconds: float) -> None:
        """About this much time remains."""


@dataclass
class Context:
    workspace: Workspace
    run: Run
    progress: Progress
    deadline: float
    """On the monotonic clock."""

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @contextlib.contextmanager
    def spending(self, purpose: str) -> Iterator[Cost]:
        """Book the time of some launches, whether or not they succeed."""
        started, cost = time.monotonic(), Cost(purpose=purpose, seconds=0)
        try:
            yield cost
        except BaseException:
            cost.failed = True
            raise
        finally:
            cost.seconds = time.monotonic() - started
            self.run.add("cost", cost)
