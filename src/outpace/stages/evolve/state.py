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
        self.silence: str | None = None
        """Why the model is not asked again in this sitting."""
        self.lock = threading.RLock()
        self.hardware = threading.RLock()
        """Lanes write side by side, and measure one at a time."""
        self._menu = Menu.of(context.workspace.project, run)
        self._settings = replace(self._menu, patches=[])

    def menu(self, choice: Choice) -> Menu:
        """With just the patches that a version has."""
        return replace(self._menu, patches=[offer.patch for offer in self.offers if offer.patch.key in choice])

    def allows(self, choice: Choice) -> bool:
        """An instruction on a resume may rule out what was found before it."""
        menu = self.menu(choice)
        settings = {
            name: value
            for name, value in choice.items()
            if name in menu.job.settings and not menu.job.settings[name].leader
        }
        return self._settings.holds(settings) and not any(map(menu.objection, menu.patches))

    @property
    def best(self) -> Milestone:
        original = Milestone(number=0, node=0, choice={}, speedups=[], shares={})
        return next((m for m in reversed(self.milestones) if self.holds(m)), original)

    def holds(self, milestone: Milestone) -> bool:
        return self.nodes[milestone.node - 1].fate == "gain" and self.allows(milestone.choice)

    def nodes_of(self, direction: Direction) -> list[Node]:
        return [node for node in self.nodes if node.direction == direction.number]

    def leader_of(self, direction: Direction, *fates: str) -> Node | None:
        found = (node for node in self.nodes_of(direction) if node.fate in fates and self.allows(node.choice))
        return max(found, key=lambda node: node.speedup or 0, default=None)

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

    def settle(self, node: Node) -> None:
        """For a node that was stored before it was judged. Only a patch that gained and stands may be delivered."""
        self.nodes[node.number - 1] = node
        for offer in (
            offer for offer in self.offers if offer.patch.name == node.patch and offer.patch.author != "rewrite"
        ):
            offer.status = (
                "offered"
                if node.fate in ("gain", "small")
                else "failed"
                if node.fate in ("failed", "different")
                else "void"
            )
            self.context.run.put("offer", offer, offer.patch.name)
        self.save(node)

    def save(self, record: Direction | Node | Trial | Milestone) -> None:
        self.context.run.put(type(record).__name__.lower(), record, str(record.number))
