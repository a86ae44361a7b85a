"""Where a run's launches go: one main place, and spare ones on which trials run side by side."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from outpace.errors import OutpaceError
from outpace.job import cluster, layout, slurm
from outpace.job.command import Command
from outpace.run import gpus
from outpace.run.local import Here
from outpace.run.place import Holding, Place
from outpace.run.slurm.allocation import Allocation
from outpace.run.slurm.queue import Claim
from outpace.run.workspace import Workspace

_USUAL_LOCAL_PLACES = 4
_CHOOSES_GPUS = re.compile(r"CUDA_VISIBLE_DEVICES|--(include|gpu[-_]ids)\b")
_NAMES_A_PORT = re.compile(r"(?<![a-z])port\b|rdzv[-_]endpoint", re.IGNORECASE)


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
        requests = list(filter(None, (cluster.request_of(self._workspace.project, command) for command in commands)))
        batches = any(slurm.split(command.words)[0] == "sbatch" for command in commands)
        if batches and any(request.hardware != requests[0].hardware for request in requests):
            raise OutpaceError(
                "The two commands ask Slurm for other resources, and a pair is timed in one allocation.",
                "Give both the same options.",
            )
        request = max(requests, key=lambda request: request.nodes, default=None)
        if request and request != self._request:
            self.release()
            self._request = request
            self.main = self._allocation(0, request)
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
        spares = self._ask_for_spares(self.main, command, (wanted or 1) - 1)
        for allocation in (self.main, *spares):
            allocation.others = [other for other in (self.main, *spares) if other is not allocation]
        try:
            yield [self.main, *spares]
        finally:
            self.main.others = []
            for allocation in spares:
                allocation.release()

    def _ask_for_spares(self, main: Allocation, command: Command, number: int) -> list[Allocation]:
        request, spares = self._request, list[Allocation]()
        assert request is not None
        if number and _NAMES_A_PORT.search(self._text(command)):  # which two jobs on one node would both take
            excluded = ",".join(filter(None, [str(request.resources.get("exclude", "")), main.take().plates[0].node]))
            request = replace(request, resources=request.resources | {"exclude": excluded})
        while len(spares) < number and not request.held_job:
            spare = self._allocation(len(spares) + 1, request)
            try:
                spare.ask()
            except OutpaceError as error:
                self._say(f"no further allocation is used. {error.cause}")
                break
            spares.append(spare)
        return spares

    def _text(self, command: Command) -> str:
        return f"{command.text()} {layout.script_text(self._workspace.project, command)}"

    def _free_gpus(self, main: Here, command: Command, ranks: int) -> list[Here]:
        """Two jobs with several ranks must not meet on a port, and Outpace can move only torchrun's default one."""
        text = self._text(command)
        may_collide = ranks > 1 and ("torchrun" not in text or _NAMES_A_PORT.search(text))
        if len(main.uuids) != ranks or _CHOOSES_GPUS.search(text) or may_collide:
            return []
        places = []
        for group in gpus.free_groups(main.uuids):
            indexes = ",".join(str(gpu.index) for gpu in group)
            variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indexes}
            places.append(Here(self._workspace, f"GPU {indexes}", [gpu.uuid for gpu in group], variables))
        return places

    def _allocation(self, number: int, request: cluster.Request) -> Allocation:
        allocation = Allocation(self._workspace, self._folder / str(number), request, self._deadline, self._say)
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
