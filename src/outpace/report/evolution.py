"""A run of `evolve` as reports show it: the trees of versions, and each direction's gain."""

import math
from dataclasses import dataclass, field
from typing import Any

from outpace.journal import tables
from outpace.journal.evolution import BestVersion, Direction, Node, mean_of
from outpace.journal.store import Run

_MOST_TREES = 60


@dataclass
class Branch:
    """A version, with the versions that were made from it."""

    node: Node
    is_best: bool
    children: list["Branch"] = field(default_factory=list)

    @property
    def result(self) -> str:
        node = self.node
        if node.score is not None:
            figure = f"{node.score:.5g}, "
        elif node.speedup:
            figure = f"{node.speedup:.2f}x, "
        else:
            figure = ""
        return figure + node.fate.replace("_", " ") + (", became best" if self.is_best else "")


@dataclass(frozen=True)
class Evolution:
    directions: list[Direction]
    nodes: list[Node]
    milestones: list[BestVersion]

    @classmethod
    def of(cls, run: Run) -> "Evolution | None":
        if not run.has(tables.COURSE):
            return None
        return cls(run.all(tables.DIRECTIONS), run.all(tables.NODES), run.all(tables.MILESTONES))

    @property
    def is_scored(self) -> bool:
        return any(milestone.score is not None for milestone in self.milestones)

    @property
    def steps(self) -> list[dict[int, float]]:
        """For each new best, the log of the gain that each direction added."""
        logs = [0.0, *(math.log(mean_of(milestone.speedups)) for milestone in self.milestones)]
        return [
            {number: share * (after - before) for number, share in milestone.shares.items()}
            for milestone, before, after in zip(self.milestones, logs, logs[1:], strict=False)
        ]

    @property
    def gains(self) -> list[tuple[Direction, float, float]]:
        """Each direction with its factor and its share of the whole gain, largest first."""
        totals: dict[int, float] = {}
        for step in self.steps:
            for number, gain in step.items():
                totals[number] = totals.get(number, 0.0) + gain
        ranked = sorted(totals.items(), key=lambda entry: -entry[1])
        return [
            (self.directions[number - 1], math.exp(gain), gain / sum(totals.values()))
            for number, gain in ranked
        ]

    @property
    def gain_rows(self) -> list[tuple[str, str]]:
        rows = [
            (d.title, f"{share:.0%} of the gain" + ("" if self.is_scored else f", {factor:.2f}x"))
            for d, factor, share in self.gains
        ]
        return rows[:_MOST_TREES]

    @property
    def trees(self) -> list[tuple[Direction, list[Branch]]]:
        """The versions of each direction, as trees.

        A long run shows only the directions that gained most, and the latest.
        """
        gained = [direction.number for direction, _, _ in self.gains[: _MOST_TREES // 2]]
        latest = [direction.number for direction in reversed(self.directions)]
        shown = sorted(list(dict.fromkeys([*gained, *latest]))[:_MOST_TREES])
        roots: dict[int, list[Branch]] = {number: [] for number in shown}
        best = {milestone.node for milestone in self.milestones}
        branches = dict[int, Branch]()
        for node in self.nodes:
            if node.direction in roots:
                branch = Branch(node, node.number in best)
                branches[node.number] = branch
                siblings = branches[node.parent].children if node.parent else roots[node.direction]
                siblings.append(branch)
        return [(self.directions[number - 1], found) for number, found in roots.items() if found]

    def as_json(self) -> dict[str, Any]:
        shown = {"number", "title", "source", "status", "remark"}
        factors = {direction.number: (factor, share) for direction, factor, share in self.gains}
        return {
            "directions": [
                {**d.model_dump(include=shown), "share_of_gain": factors.get(d.number, (1, 0.0))[1]}
                for d in self.directions
            ],
            "versions": [
                {**node.model_dump(exclude={"diff"}), "speedup": node.speedup}
                for node in self.nodes
            ],
            "bests": [milestone.node for milestone in self.milestones],
        }
