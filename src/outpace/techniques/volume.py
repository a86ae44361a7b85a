"""Alternates rounds of little data with rounds of nearly all (after PODS, arXiv 2605.14773).

The formula is our own.
"""

import bisect
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from outpace.techniques.samplers import ResumableSampler

__all__ = ["OscillatingSampler", "ratios"]

_EDGE = 0.05


def ratios(budget: float, rounds: int) -> list[float]:
    """Return each round's share of the data.

    Low rounds come first, so the running mean is never above `budget`.
    """
    if not 0 < budget <= 1:
        raise ValueError(f"budget must be above 0 and at most 1, not {budget}")
    high = 1 - _EDGE
    if not _EDGE < budget < high:
        return [budget] * rounds
    lows = max(1, math.ceil((high - budget) / (budget - _EDGE) - 1e-9))
    low = ((lows + 1) * budget - high) / lows
    return [high if number % (lows + 1) == lows else low for number in range(rounds)]


class OscillatingSampler(ResumableSampler):
    """A sampler whose rounds use the shares of the data that `ratios` gives.

    One pass over it is the whole run of `rounds` rounds, so train for one epoch.

    `select(round, count)` is called when a round begins, and must give every rank the same `count`
    indexes in the order of their use. By default they are drawn at random.
    """

    def __init__(
        self,
        size: int,
        *,
        budget: float,
        rounds: int,
        select: Callable[[int, int], Sequence[int]] | None = None,
        seed: int = 0,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        counts = (math.floor(size * ratio + 1e-9) for ratio in ratios(budget, rounds))
        self._ends = [0, *itertools.accumulate(counts)]
        super().__init__(self._ends[-1], rank, ranks)
        self._select = select or (
            lambda number, count: random.Random(f"{seed} {number}").sample(range(size), count)
        )
        self._round = -1
        self._chosen = list[int]()

    def _at(self, position: int) -> int:
        number = bisect.bisect(self._ends, position) - 1
        if number != self._round:
            count = self._ends[number + 1] - self._ends[number]
            self._chosen = [int(index) for index in self._select(number, count)]
            self._round = number
            if len(self._chosen) != count:
                raise ValueError(
                    f"select must give {count} indexes for round {number}, not {len(self._chosen)}"
                )
        return self._chosen[position - self._ends[number]]

    def state_dict(self) -> dict[str, Any]:
        """Return the position and the current round's samples.

        A selector that looks at the model would not choose the same samples again.
        """
        return {**super().state_dict(), "round": self._round, "chosen": list(self._chosen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._round = state["round"]
        self._chosen = list(state["chosen"])
