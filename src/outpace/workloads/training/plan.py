"""How many updates each kind of launch makes."""

from pydantic import BaseModel

FEWEST_UPDATES = 5
_WINDOW_SECONDS, _TURN_SECONDS = 3.0, 0.25
_SHORTEST_WINDOW, _LONGEST_WINDOW = 8, 200


class Plan(BaseModel):
    warmup: int
    window: int
    """Timed updates of a confirming run. Audits cover the warm-up and all of these."""
    turn: int
    """Updates that one side makes before the other has the machine."""
    whole: bool = False
    """The job ends with the window."""

    @classmethod
    def for_updates_of(cls, seconds: float, total: int | None = None) -> "Plan":
        """`total` is the number of updates that the job has, or that the user asked for."""
        warmup = 3 if total is None or total >= 8 else 2
        wanted = min(max(round(_WINDOW_SECONDS / seconds), _SHORTEST_WINDOW), _LONGEST_WINDOW)
        window = wanted if total is None else total - warmup
        return cls(warmup=warmup, window=window, turn=max(1, min(round(_TURN_SECONDS / seconds), window // 4)))

    @property
    def updates(self) -> int:
        return self.warmup + self.window

    def gates(self, screening: bool) -> list[int]:
        end = self.warmup + (min(self.window, max(4, self.window * 2 // 3)) if screening else self.window)
        return [*range(self.warmup + self.turn, end, self.turn), end]
