"""What every workload runs with: a workspace, a journal, a clock, and someone to tell."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from pydantic import BaseModel

from outpace import clock
from outpace.journal.records import Cost
from outpace.journal.store import Run
from outpace.run.failure import LaunchFailed
from outpace.run.places import Places
from outpace.run.workspace import Workspace
from outpace.verify.evidence import Machine

Found = TypeVar("Found")

_ALLOCATIONS = 3


def despite_lost_nodes(launch: Callable[[], Found]) -> Found:
    for _ in range(_ALLOCATIONS - 1):
        try:
            return launch()
        except LaunchFailed as failure:
            if failure.cause != "lost":
                raise
    return launch()


class Progress(Protocol):
    def doing(self, activity: str) -> None: ...

    def done(self, line: str) -> None: ...


@dataclass
class Context:
    workspace: Workspace
    run: Run
    progress: Progress
    deadline: float
    """On the budget's clock."""
    places: Places
    gpu_seconds: float | None = None
    """The most to spend."""
    parallel: int | None = None
    devices: int = 0
    """The accelerators of one place."""
    _started: float = field(default_factory=clock.now)
    _locks: dict[tuple[str, str], threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))

    def use_machine(self, machine: Machine) -> None:
        self.use_devices(machine.gpus, 0 if machine.device == "cpu" else machine.ranks)

    def use_devices(self, uuids: list[str], devices: int) -> None:
        """Once it is known how many the job holds, the GPU budget becomes a deadline."""
        self.places.note_gpus(uuids)
        self.devices = max(devices, *(holding.gpus for holding in self.places.holdings), 0)
        if self.gpu_seconds and self.devices:
            self.deadline = min(self.deadline, self._started + self.gpu_seconds / self.devices)

    def charge(self, seconds: float) -> None:
        """For the time that a spare place was held."""
        if self.gpu_seconds and self.devices:
            self.gpu_seconds -= seconds * self.devices
            self.deadline = min(self.deadline, self._started + self.gpu_seconds / self.devices)

    def once(self, name: str, key: str, purpose: str, activity: str, launch: Callable[[], BaseModel]) -> None:
        """Puts what `launch` gives in the journal, unless it is there."""

        def attempt() -> BaseModel:
            self.progress.doing(activity)
            with self.spending(purpose) as cost:
                record = launch()
                cost.failed = bool(getattr(record, "failure", None))
                return record

        with self._locks[name, key]:
            if not self.run.digest(name, key):
                self.run.put(name, despite_lost_nodes(attempt), key)

    @property
    def seconds_left(self) -> float:
        return self.deadline - clock.now()

    @contextlib.contextmanager
    def spending(self, purpose: str) -> Iterator[Cost]:
        """Book the time of some launches, whether or not they succeed."""
        started, cost = clock.now(), Cost(purpose=purpose, seconds=0)
        try:
            yield cost
        except BaseException:
            cost.failed = True
            raise
        finally:
            cost.seconds = clock.now() - started
            cost.devices = self.devices if self.places.is_local else 0
            with self._locks["cost", ""]:
                self.run.add("cost", cost)
            self.book_holdings()

    def book_holdings(self) -> None:
        for holding in self.places.holdings:
            self.run.put("holding", holding, f"{holding.job}/{holding.started_at}")
