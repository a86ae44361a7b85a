"""A Slurm allocation as a place: taken once, held from launch to launch, and taken again after a node is lost."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from outpace import clock
from outpace.errors import JobError, OutpaceError
from outpace.job.cluster import Request
from outpace.job.variant import Variant
from outpace.run.failure import LaunchFailed
from outpace.run.gpus import Survey
from outpace.run.place import Holding
from outpace.run.slurm import link, step
from outpace.run.slurm.queue import Claim
from outpace.run.slurm.remote import Agents, RemoteExecution
from outpace.run.workspace import ISOLATIONS, Workspace
from outpace.units import count, duration

_ATTEMPTS = 3
_SECONDS_BETWEEN_QUESTIONS = (1.0, 30.0)


class Allocation:
    def __init__(
        self, workspace: Workspace, folder: Path, request: Request, deadline: float, say: Callable[[str], None]
    ) -> None:
        self.workspace, self._request, self._deadline, self._say = workspace, request, deadline, say
        self._claim = Claim(folder)
        self._agents: Agents | None = None
        self._holdings: list[Holding] = []
        self.others: list[Allocation] = []
        """While one of them works, waiting for this one costs time."""

    @property
    def name(self) -> str:
        """The same nodes may give another job other GPUs and cores."""
        plates = self.take().plates
        return f"job {plates[0].job} on {','.join(plate.node for plate in plates)}"

    @property
    def is_ready(self) -> bool:
        return bool(self._agents or link.doorplates(self._claim.folder))

    @property
    def holdings(self) -> list[Holding]:
        if self._agents:
            self._holdings[-1].held_seconds = time.time() - self._holdings[-1].started_at
        return self._holdings

    def open(self, variant: Variant, deadline: float) -> RemoteExecution:
        outputs = [str(folder) for folder in self.workspace.protected]
        return RemoteExecution(self.take(deadline), variant, outputs, self._after_a_loss)

    def survey(self) -> Survey:
        agents = self.take()
        try:
            found: list[Survey] = agents.call("survey")
        except LaunchFailed:
            self._after_a_loss()
            raise
        hardware = " and ".join(dict.fromkeys(survey.hardware for survey in found))
        nodes = f"{count(len(found), 'node')} under Slurm" + f", each with {hardware}" * bool(hardware)
        return Survey(gpus=[gpu for survey in found for gpu in survey.gpus], hardware=nodes)

    def ask(self) -> None:
        """Join the queue, unless a job of an earlier Outpace is there for the same resources."""
        if (self._claim.serves(self._request) and self._claim.waiting_for()) or self._is_left_over():
            return
        self._claim.submit(self._request, self._deadline - clock.now())

    def _is_left_over(self) -> bool:
        held = self._claim.serves(self._request) and self._request.held_job
        return bool(held and link.doorplates(self._claim.folder))

    def take(self, deadline: float = float("inf")) -> Agents:
        log = ""
        for _ in range(_ATTEMPTS):
            if self._agents:
                return self._agents
            earlier = self._claim.ticket
            self.ask()
            plates = self._wait(min(deadline, self._deadline))
            if not (plates and self._attach(plates, again=self._claim.ticket is earlier and not self.others)):
                log = self._claim.log() or log
                self._claim.cancel()
        if self._agents:
            return self._agents
        raise JobError(
            f"Outpace could not start on the nodes, or could not reach them, in {_ATTEMPTS} allocations.",
            "This folder and Outpace itself must lie on a file system that the nodes share, and this machine must be "
            "able to connect to them. Otherwise run Outpace in a batch job.",
            log,
        )

    def _wait(self, deadline: float) -> list[link.Doorplate]:
        started, asked_at, said = time.monotonic(), 0.0, ""
        while not (plates := link.doorplates(self._claim.folder)):
            alone = not any(other._agents for other in self.others)
            if self.workspace.closing.is_set() or (not alone and clock.now() > deadline):
                raise LaunchFailed("out_of_time", "was still in the queue when the time ran out")
            with clock.paused() if alone else contextlib.nullcontext():
                shortest, longest = _SECONDS_BETWEEN_QUESTIONS
                if time.monotonic() - asked_at > min(max(shortest, (time.monotonic() - started) / 10), longest):
                    asked_at, reason = time.monotonic(), self._claim.waiting_for()
                    if reason is None:
                        break
                    if reason not in (said, "None") and asked_at - started > 3:
                        self._say(f"waiting for Slurm ({reason})" + "; this time is not counted" * alone)
                        said = reason
                time.sleep(0.2)
        return plates

    def _attach(self, plates: list[link.Doorplate], again: bool) -> bool:
        assert self._claim.ticket is not None
        workspace, names = self.workspace, [plate.node for plate in plates]
        variables = {step.NODES: ",".join(names)}
        variables |= {"SLURM_JOB_NAME": str(name)} if (name := self._request.resources.get("job-name")) else {}
        try:
            agents = Agents(plates, (self._claim.folder / link.KEY).read_bytes())
        except link.BROKEN:
            return False
        try:
            kinds = agents.call("hello", workspace.project, workspace.wanted_isolation, variables)
            workspace.settle_for(max(kinds, key=list(ISOLATIONS).index))
        except (LaunchFailed, OutpaceError) as error:
            agents.dismiss()
            if isinstance(error, OutpaceError):
                raise
            return False
        started_at = min(plate.started_at for plate in plates)
        queued = max(0.0, started_at - self._claim.ticket.asked_at)
        gpus = sum(plate.gpus for plate in plates)
        self._holdings.append(
            Holding(job=plates[0].job, nodes=names, gpus=gpus, queued_seconds=queued, started_at=started_at)
        )
        self._agents = agents
        self._say(f"reattached to {self.name}" if again else f"running as {self.name}, after {duration(queued)}")
        return True

    def _after_a_loss(self) -> None:
        if self._agents and not self.workspace.closing.is_set():
            self._say(f"{self.name} lost a node or ended, so another is asked for")
        self.release()

    def release(self) -> None:
        self._holdings, agents, self._agents = self.holdings, self._agents, None
        if agents:
            agents.dismiss()
        self._claim.cancel()
