"""What provides places to run: this machine, or a cluster's scheduler."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from outpace.job.command import Command
from outpace.run.places.place import Holding, Place
from outpace.run.workspace import Workspace


class Scheduler(abc.ABC):
    is_local = False
    """Whether its places are on this machine.

    If so, two runs can be interleaved and no time is spent in a queue.
    """

    def __init__(
        self, workspace: Workspace, state: Path, deadline: float, say: Callable[[str], None]
    ) -> None:
        """Create a scheduler.

        `state` is Outpace's folder in the project, for what must outlive the command.
        """
        self._workspace = workspace
        self._state = state
        self._deadline = deadline
        self._say = say

    @abc.abstractmethod
    def place_for(self, commands: Sequence[Command]) -> Place | None:
        """Return the main place for these commands, or None if they do not use this scheduler."""

    @contextlib.contextmanager
    def spares(self, command: Command, ranks: int, wanted: int | None) -> Iterator[Sequence[Place]]:
        """Hold further places for trials that run side by side. `wanted` includes the main one."""
        yield []

    @property
    def holdings(self) -> list[Holding]:
        """The allocations that it has held, for the report's costs."""
        return []

    def note_gpus(self, uuids: list[str]) -> None:  # noqa: B027
        """Record which GPUs the job computes on."""

    def release(self) -> None:  # noqa: B027
        """Give back what is held. A later launch takes it again."""

    def close(self) -> None:
        """Clean up when the command ends. It is called on every scheduler, chosen or not."""
        self.release()
