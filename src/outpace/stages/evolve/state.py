"""All that the loop knows. Each change goes to the journal at once, from which it is rebuilt after a kill."""

import math
import threading
from dataclasses import replace
from typing import Any

from outpace.diagnose.diagnosis import Diagnosis
from outpace.job.spec import Choice
from outpace.journal.evolution import Course, Direction, Milestone, Node, mean_of
from outpace.journal.records import Offer, Trial
from outpace.stages.evolve.controls import Controls
from outpace.stages.menu import Menu
from outpace.workloads.context import Context
from outpace.workloads.seam import Workload

_LEAST_NOISE, _MOST_DOCTORS_NOISE, _DOCTORS_WEIGHT = 0.01, 0.08, 2
_DEVIATIONS = 2.0


class State:
    def __init__(self, context: Context, workload: Workload, diagnosis: Diagnosis) -> None:
        self.context, self.workload, self.diagnosis, run = context, workload, diagnosis, context.run
        self.course = run.require("course", Course)
        self.directions, self.nodes = run.all("direction", Direction), run.all("node", Node)
        self.milestones, self.offers = run.all("milestone", Milestone), run.all("offer", Offer)
        self.trials = run.all("trial", Trial)
        self.controls = Controls(context.workspace.project)
        self.notes: list[str] = []
        self.halted: str | None = None
        """Why no further trial starts."""
        self.lock = threading.RLock()
        self.hardware = threading.Lock()
        """Lanes write side by side, and measure one at a time."""
        self._menu = Menu.of(context.workspace.project, run)

    def menu(self, choice: Choice) -> Menu:
        """With just the patches that a version has."""
        return replace(self._menu, patches=[offer.patch for offer in self.offers if offer.patch.key in choice])

    @property
    def best(self) -> Milestone:
        return (
            self.milestones[-1] if self.milestones else Milestone(number=0, node=0, choice={}, speedups=[], shares={})
        )

    def nodes_of(self, direction: Direction) -> list[Node]:
        return [node for node in self.nodes if node.direction == direction.number]

    def leader_of(self, direction: Direction, *fates: str) -> Node | None:
        return max((n for n in self.nodes_of(direction) if n.fate in fates), key=lambda n: n.speedup or 0, default=None)

    @property
    def noise(self) -> float:
        """Of one short measurement: the doctor's rough figure, corrected by every version that was measured again."""
        squares, freedom = _DOCTORS_WEIGHT * min(self.diagnosis.noise, _MOST_DOCTORS_NOISE) ** 2, _DOCTORS_WEIGHT
        for node in self.nodes[-200:]:
            squares += sum(math.log(speedup / mean_of(node.speedups)) ** 2 for speedup in node.speedups)
            freedom += max(0, len(node.speedups) - 1)
        return max(_LEAST_NOISE, math.sqrt(squares / freedom))

    def threshold(self, ours: int, theirs: int) -> float:
        """The log of the least gain that is above the noise, from so many measurements of each side."""
        return _DEVIATIONS * self.noise * math.sqrt(1 / ours + (1 / theirs if theirs else 0))

    def clears_the_noise(self, speedups: list[float], other: list[float]) -> bool:
        return math.log(mean_of(speedups) / mean_of(other)) > self.threshold(len(speedups), len(other))

    def new_direction(self, **fields: Any) -> Direction:
        with self.lock:
            self.directions.append(direction := Direction(number=len(self.directions) + 1, **fields))
            self.save(direction)
        return direction

    def add(self, record: Node | Trial | Milestone) -> None:
        """It gets its number here."""
        records: Any = {Node: self.nodes, Trial: self.trials, Milestone: self.milestones}[type(record)]
        with self.lock:
            record.number = len(records) + 1
            records.append(record)
            self.save(record)

    def save(self, record: Direction | Node | Trial | Milestone) -> None:
        self.context.run.put(type(record).__name__.lower(), record, str(record.number))
