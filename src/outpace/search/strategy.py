"""The seam between a search strategy and whatever runs its candidates."""

from dataclasses import dataclass
from typing import Protocol

Value = bool | int | float | str
Point = dict[str, Value]
"""The settings that differ from the baseline."""


@dataclass(frozen=True)
class Dimension:
    name: str
    values: tuple[Value, ...]
    """Most promising first, without the baseline's."""
    slow_start: bool = False


class Strategy(Protocol):
    def ask(self) -> Point | None:
        """The next candidate, or None when there is none."""

    def tell(self, point: Point, speedup: float | None) -> None:
        """None says that the candidate failed or was wrong."""

    def would_lead(self, speedup: float) -> bool:
        """Whether a candidate this fast is a contender, and so worth an audit."""

    def leaders(self) -> list[Point]:
        """Each candidate that took the lead, best first."""
