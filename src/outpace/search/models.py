"""Time, memory and feasibility, fitted to one job's trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtr

from outpace.search import results as reading
from outpace.search.gaussian import Readings
from outpace.search.kernel import Kernel
from outpace.search.regression import Advice, Inputs, Regression
from outpace.search.results import Result
from outpace.search.space import Array, Columns

Quantity = Literal["time", "memory", "works"]
Guess = dict[Quantity, Advice]
Prior = Callable[[Columns], Guess]
Design = dict[Quantity, Inputs]

SCALE: dict[Quantity, float] = {"time": 0.06, "memory": 0.08, "works": 0.6}
"""How much one setting is expected to move each quantity, beyond what the prior knows."""
_BLAME_MEMORY = 0.25
"""Other failures are rarer than this, so at such odds of not fitting, memory is the likelier cause."""
_TIME_OFFSET = 30.0


@dataclass(frozen=True)
class Conditions:
    capacity_bytes: int | None = None
    noise: float = 0.02
    """The relative deviation of one trial's speed."""
    has_baseline: bool = False
    """The first result is a baseline's."""


def no_prior(columns: Columns) -> Guess:
    zero = np.zeros(len(next(iter(columns.values()))))
    none = np.zeros((len(zero), 0))
    return {
        "time": Advice(zero, none, _TIME_OFFSET),
        "memory": Advice(zero + 2, none, 2.0),
        "works": Advice(zero + 2, none, 0.7),
    }


def design(encoded: Array, *guesses: Guess) -> Design:
    return {quantity: Inputs(encoded, tuple(guess[quantity] for guess in guesses)) for quantity in SCALE}


class Models:
    """`without` names parts that a benchmark leaves out."""

    def __init__(
        self,
        kernel: Kernel,
        tried: Design,
        results: Sequence[Result],
        conditions: Conditions,
        without: frozenset[str] = frozenset(),
    ) -> None:
        # A peak that was survived shows that the room is at least that large.
        survived = max((result.peak_bytes or 0 for result in results if result.fate == "ran"), default=0)
        self._capacity = conditions.capacity_bytes and max(conditions.capacity_bytes, survived)
        self._without = without
        if "memory" in without:
            self._capacity = None
        fates = np.array([result.fate for result in results], dtype=str)
        self.readings: dict[Quantity, Readings] = {
            "time": reading.time_readings(results, conditions.noise, conditions.has_baseline)
        }

        def fit(quantity: Quantity) -> Regression:
            calibrated = quantity == "time" and "calibration" not in without
            return Regression(kernel, tried[quantity], self.readings[quantity], SCALE[quantity], calibrated)

        blamed = np.zeros(len(results), dtype=bool)
        self.readings["memory"] = reading.memory_readings(results, self._capacity, blamed)
        self.memory = fit("memory")
        if (blamed := (fates == "unknown") & (1 - self._fits(tried) > _BLAME_MEMORY)).any():
            self.readings["memory"] = reading.memory_readings(results, self._capacity, blamed)
            self.memory = fit("memory")
        unexplained = (fates == "unknown") & ~blamed | (fates == "out_of_memory") & (not self._capacity)
        self.readings["works"] = reading.works_readings(results, unexplained)
        self.time, self._works = fit("time"), fit("works")

    def chance_to_run(self, points: Design) -> Array:
        if "feasibility" in self._without:
            return self._fits(points)
        mean, deviation = self._works.predict(points["works"])
        return np.asarray(self._fits(points) * ndtr(mean / np.hypot(deviation, reading.WORKS_NOISE)))

    def _fits(self, points: Design) -> Array:
        if not self._capacity:
            return np.ones(len(points["memory"].encoded))
        mean, deviation = self.memory.predict(points["memory"])
        return np.asarray(ndtr((reading.log_gib(self._capacity) - mean) / np.hypot(deviation, 0.03)))
