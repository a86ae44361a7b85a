"""Slurm as a scheduler: one main allocation, and spare ones like it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from outpace.errors import OutpaceError
from outpace.job import cluster, layout, slurm
from outpace.job.command import Command
from outpace.run.places.place import Holding
from outpace.run.places.scheduler import Scheduler
from outpace.run.places.slurm.allocation import Allocation
from outpace.run.places.slurm.queue import Claim
from outpace.run.workspace import Workspace


class Slurm(Scheduler):
    def __init__(
        self, workspace: Workspace, state: Path, deadline: float, say: Callable[[str], None]
    ) -> None:
        super().__init__(workspace, state / "slurm", deadline, say)
        self._main: Allocation | None = None
        self._request: cluster.ResourceRequest | None = None
        self._allocations: list[Allocation] = []

    def place_for(self, commands: Sequence[Command]) -> Allocation | None:
        """Take one allocation for all the commands, if any of them goes through Slurm.

        It is as large as the largest request.
        """
        found = (cluster.request_of(self._workspace.project, command) for command in commands)
        requests = [request for request in found if request]
        batches = any(slurm.split(command.words)[0] == "sbatch" for command in commands)
        if batches and any(request.hardware != requests[0].hardware for request in requests):
            raise OutpaceError(
                "The two commands ask Slurm for different resources, "
                "and a pair is timed in one allocation.",
                "Give both the same options.",
            )
        request = max(requests, key=lambda request: request.nodes, default=None)
        if request and request != self._request:
            self.release()
            self._request = request
            self._main = self._allocation(0, request)
            self._main.take()
        return self._main

    @contextlib.contextmanager
    def spares(
        self, command: Command, ranks: int, wanted: int | None
    ) -> Iterator[list[Allocation]]:
        main = self._main
        assert main is not None
        spares = self._ask_for_spares(main, command, (wanted or 1) - 1)
        for allocation in (main, *spares):
            allocation.others = [other for other in (main, *spares) if other is not allocation]
        try:
            yield spares
        finally:
            main.others = []
            for allocation in spares:
                allocation.release()

    def _ask_for_spares(self, main: Allocation, command: Command, number: int) -> list[Allocation]:
        request = self._request
        assert request is not None
        if number and layout.names_a_port(self._workspace.project, command):
            # Two jobs on one node would both bind that port.
            nodes = [str(request.resources.get("exclude", "")), main.take().addresses[0].node]
            excluded = ",".join(filter(None, nodes))
            request = replace(request, resources=request.resources | {"exclude": excluded})
        spares: list[Allocation] = []
        while len(spares) < number and not request.held_job:
            spare = self._allocation(len(spares) + 1, request)
            try:
                spare.ask()
            except OutpaceError as error:
                self._say(f"no further allocation is used. {error.cause}")
                break
            spares.append(spare)
        return spares

    def _allocation(self, number: int, request: cluster.ResourceRequest) -> Allocation:
        allocation = Allocation(
            self._workspace, self._state / str(number), request, self._deadline, self._say
        )
        self._allocations.append(allocation)
        return allocation

    @property
    def holdings(self) -> list[Holding]:
        return [holding for allocation in self._allocations for holding in allocation.holdings]

    def release(self) -> None:
        for allocation in self._allocations:
            allocation.release()

    def close(self) -> None:
        """Release every allocation, and cancel the jobs that a killed invocation left queued."""
        self.release()
        for folder in self._state.glob("*"):
            Claim(folder).cancel()
