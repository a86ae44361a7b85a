"""Where a run's launches go: one main place, and spare ones on which trials run side by side."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from outpace.job import cluster, layout
from outpace.job.command import Command
from outpace.run import gpus
from outpace.run.local import Here
from outpace.run.place import Holding, Place
from outpace.run.slurm.allocation import Allocation
from outpace.run.slurm.queue import Claim
from outpace.run.workspace import Workspace

_USUAL_LOCAL_PLACES = 4
_CHOOSES_GPUS_OR_PORT = re.compile(r"CUDA_VISIBLE_DEVICES|(?i:port\b)|rdzv[-_]endpoint|--(include|gpu[-_]ids)\b")


class Places:
    def __init__(self, workspace: Workspace, folder: Path, deadline: float, say: Callable[[str], None]) -> None:
        self._workspace, self._folder, self._deadline, self._say = workspace, folder, deadline, say
        self.main: Here | Allocation = Here(workspace)
        self._request: cluster.Request | None = None
        self._allocations: list[Allocation] = []
        self._bound = threading.local()

    @property
    def current(self) -> Place:
        """The one that this thread works at."""
        return getattr(self._bound, "place", self.main)

    def bind(self, place: Place) -> None:
        self._bound.place = place

    @property
    def is_local(self) -> bool:
        return self._request is None

    @property
    def holdings(self) -> list[Holding]:
        return [holding for allocation in self._allocations for holding in allocation.holdings]

    def choose(self, commands: Sequence[Command]) -> None:
        """If any of them goes through Slurm, all run in one allocation, as large as the largest."""
        requests = filter(None, (cluster.request_of(self._workspace.project, command) for command in commands))
        request = max(requests, key=lambda request: request.nodes, default=None)
        if request and request != self._request:
            self.release()
            self._request = request
            self.main = self._allocation(0)
            self.main.take()

    def note_gpus(self, uuids: list[str]) -> None:
        if isinstance(self.main, Here):
            self.main.uuids = uuids

    @contextlib.contextmanager
    def for_trials(self, command: Command, ranks: int, wanted: int | None) -> Iterator[list[Place]]:
        """The main place, then spare ones, which are handed back afterwards."""
        if isinstance(self.main, Here):
            yield [self.main, *self._free_gpus(self.main, command, ranks)[: (wanted or _USUAL_LOCAL_PLACES) - 1]]
            return
        assert self._request is not None
        spares = [] if self._request.held_job else [self._allocation(number) for number in range(1, wanted or 1)]
        try:
            for allocation in (self.main, *spares) if spares else ():
                allocation.stops_the_clock = False
                allocation.ask()
            yield [self.main, *spares]
        finally:
            self.main.stops_the_clock = True
            for allocation in spares:
                allocation.release()

    def _free_gpus(self, main: Here, command: Command, ranks: int) -> list[Here]:
        """Two jobs with several ranks must not meet on a port, and Outpace can move only torchrun's default one."""
        text = f"{command.text()} {layout.script_text(self._workspace.project, command)}"
        if len(main.uuids) != ranks or _CHOOSES_GPUS_OR_PORT.search(text) or (ranks > 1 and "torchrun" not in text):
            return []
        places = []
        for group in gpus.free_groups(main.uuids):
            indexes = ",".join(str(gpu.index) for gpu in group)
            variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indexes}
            places.append(Here(self._workspace, f"GPU {indexes}", [gpu.uuid for gpu in group], variables))
        return places

    def _allocation(self, number: int) -> Allocation:
        assert self._request is not None
        allocation = Allocation(self._workspace, self._folder / str(number), self._request, self._deadline, self._say)
        self._allocations.append(allocation)
        return allocation

    def release(self) -> None:
        for allocation in self._allocations:
            allocation.release()

    def close(self) -> None:
        """Also whatever an Outpace that was killed has left in the queue."""
        self.release()
        for folder in self._folder.glob("*"):
            Claim(folder).cancel()
