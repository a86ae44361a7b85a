"""This machine as a scheduler: its spare places are groups of free GPUs."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from outpace.job import layout
from outpace.job.command import Command
from outpace.run.places import gpus
from outpace.run.places.local import LocalPlace
from outpace.run.places.scheduler import Scheduler

_USUAL_PLACES = 4
_CHOOSES_GPUS = re.compile(r"CUDA_VISIBLE_DEVICES|--(include|gpu[-_]ids)\b")


class ThisMachine(Scheduler):
    is_local = True

    @cached_property
    def _main(self) -> LocalPlace:
        return LocalPlace(self._workspace)

    def place_for(self, commands: Sequence[Command]) -> LocalPlace:
        return self._main

    def note_gpus(self, uuids: list[str]) -> None:
        self._main.uuids = uuids

    @contextlib.contextmanager
    def spares(
        self, command: Command, ranks: int, wanted: int | None
    ) -> Iterator[list[LocalPlace]]:
        yield self._free_gpus(command, ranks)[: (wanted or _USUAL_PLACES) - 1]

    def _free_gpus(self, command: Command, ranks: int) -> list[LocalPlace]:
        project = self._workspace.project
        text = f"{command.text()} {layout.script_text(project, command)}"
        # Two jobs with several ranks must not share a port, and Outpace can change only torchrun's
        # default one.
        may_collide = ranks > 1 and (
            "torchrun" not in text or layout.names_a_port(project, command)
        )
        if len(self._main.uuids) != ranks or _CHOOSES_GPUS.search(text) or may_collide:
            return []
        places = []
        for group in gpus.free_groups(self._main.uuids):
            indexes = ",".join(str(gpu.index) for gpu in group)
            variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indexes}
            places.append(
                LocalPlace(
                    self._workspace, f"GPU {indexes}", [gpu.uuid for gpu in group], variables
                )
            )
        return places
