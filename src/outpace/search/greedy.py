"""Changes one setting at a time, and keeps each change that gains more than the noise."""

from outpace.search.strategy import Dimension, Point, Value


class Greedy:
    def __init__(self, dimensions: list[Dimension], trials: int, least_gain: float) -> None:
        # Every setting's first value comes before any second one. Of those that fit the budget, the ones
        # that slow each launch go last, since every trial after a kept one pays for it.
        ranked = [(rank, dimension, value) for dimension in dimensions for rank, value in enumerate(dimension.values)]
        fitting = sorted(ranked, key=lambda move: move[0])[:trials]
        ordered = sorted(fitting, key=lambda move: move[1].slow_start)
        self._moves: list[tuple[str, Value]] = [(dimension.name, value) for _, dimension, value in ordered]
        self._least_gain = least_gain
        self._leaders: list[tuple[Point, float]] = [({}, 1.0)]

    def ask(self) -> Point | None:
        return self._leaders[-1][0] | dict(self._moves[:1]) if self._moves else None

    def tell(self, point: Point, speedup: float | None) -> None:
        self._moves = [(name, value) for name, value in self._moves if point.get(name) != value]
        if speedup is not None and self.would_lead(speedup):
            self._leaders.append((point, speedup))

    def would_lead(self, speedup: float) -> bool:
        return speedup > self._leaders[-1][1] * (1 + self._least_gain)

    def leaders(self) -> list[Point]:
        return [point for point, _ in reversed(self._leaders[1:])]
