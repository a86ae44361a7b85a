"""What `evolve` keeps in the journal. Old journals must open, so fields are only added, with defaults."""

import statistics
from typing import Literal

from pydantic import BaseModel

from outpace.job.spec import Choice

Fate = Literal[
    "gain", "small", "no_gain", "refused", "failed", "different", "void", "off_direction", "waiting", "untried"
]


class Course(BaseModel):
    """How the run is steered."""

    lanes: int = 2
    depth: int = 3
    """The most candidates in one direction."""
    asks_approval: bool = False
    notes: list[str] = []
    """The user's, oldest first."""
    profiled: Choice = {}
    """The version that the latest profile is of."""


class Direction(BaseModel):
    number: int
    key: str
    """By which a later run knows it."""
    title: str
    source: Literal["settings", "rewrite", "model", "merge", "pool"]
    hypotheses: list[str] = []
    """In words, or for a rewrite its patch's name."""
    start: Choice = {}
    start_speedups: list[float] = []
    status: Literal["open", "gained", "small", "refuted", "done"] = "open"
    """`gained` and `small` still wait to be joined with the best."""
    remark: str = ""


class Node(BaseModel):
    """One candidate in a direction's tree."""

    number: int
    direction: int
    parent: int | None = None
    hypothesis: str = ""
    title: str = ""
    choice: Choice = {}
    patch: str | None = None
    diff: str = ""
    trial: int | None = None
    speedups: list[float] = []
    """Over the original, one for each short measurement."""
    score: float | None = None
    fate: Fate = "no_gain"
    detail: str = ""

    @property
    def speedup(self) -> float | None:
        return mean_of(self.speedups) if self.speedups else None


class Milestone(BaseModel):
    """A new best."""

    number: int
    node: int
    choice: Choice
    speedups: list[float]
    score: float | None = None
    shares: dict[int, float]
    """Of this step's gain, by direction."""


def mean_of(speedups: list[float]) -> float:
    """The original itself has none."""
    return statistics.geometric_mean(speedups) if speedups else 1.0
