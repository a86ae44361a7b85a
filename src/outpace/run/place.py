"""What a launch needs from where it runs: this machine, some of its GPUs, or a Slurm allocation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel

from outpace.job.variant import Variant
from outpace.run.gpus import Survey
from outpace.run.listener import Event
from outpace.run.mode import Mode
from outpace.run.workspace import Workspace


class Peer(Protocol):
    """A process of the job that has called in."""

    def send(self, order: str, **fields: Any) -> None: ...

    @property
    def process_id(self) -> int | None: ...


@dataclass(frozen=True)
class State:
    status: int | None = None
    """The command's exit status, once it has one."""
    output: str = ""
    """Only the end of it."""
    diverted: tuple[str, ...] = ()
    """In a fresh state, the new paths that the job made outside its workspace."""


class Execution(Protocol):
    """One variant's sandbox and processes. Any method may raise LaunchFailed when a node is lost."""

    def start(self, variant: Variant, mode: Mode) -> None:
        """After `stop`, it starts again among the files that the job wrote."""

    def poll(self, seconds: float) -> Iterator[tuple[Peer, Event]]: ...

    def state(self, fresh: bool = False) -> State:
        """`fresh` is for a verdict on a failure, and waits for every node's word."""

    def activity(self) -> tuple[float, int]:
        """Processor seconds used and bytes moved so far."""

    def has_loaded_torch(self) -> bool:
        """Whether any of its processes has, with or without the probe."""

    def freeze(self, frozen: bool) -> None: ...

    def read(self, name: str) -> bytes | None:
        """A file in the job's `TMPDIR`."""

    def written(self, most_bytes: int) -> dict[str, bytes]:
        """The newest files that the job has written in its folder, each of at most that size."""

    def stop(self) -> None: ...

    def close(self) -> None: ...


class Place(Protocol):
    @property
    def workspace(self) -> Workspace: ...

    @property
    def name(self) -> str:
        """Of its hardware. Times from two places with other names are never set side by side."""

    @property
    def is_ready(self) -> bool:
        """A launch would not wait in a queue."""

    def open(self, variant: Variant, deadline: float) -> Execution: ...

    def survey(self) -> Survey: ...

    def release(self) -> None: ...


class Holding(BaseModel):
    """A Slurm allocation, for as long as Outpace had it."""

    job: str
    nodes: list[str]
    gpus: int
    queued_seconds: float
    started_at: float
    held_seconds: float = 0.0
