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
"""The chance of not fitting above which a failure of unknown cause is blamed on memory.

Other failures are rarer than this, so memory is then the likelier cause.
"""
_TIME_OFFSET = 30.0


@dataclass(frozen=True)
class Conditions:
    capacity_bytes: int | None = None
    noise: float = 0.02
    """The relative deviation of one trial's speed."""
    has_baseline: bool = False
    """Whether the first result is the baseline's."""


def no_prior(columns: Columns) -> Guess:
    zero = np.zeros(len(next(iter(columns.values()))))
    none = np.zeros((len(zero), 0))
    return {
        "time": Advice(zero, none, _TIME_OFFSET),
        "memory": Advice(zero + 2, none, 2.0),
        "works": Advice(zero + 2, none, 0.7),
    }


def design(encoded: Array, *guesses: Guess) -> Design:
    return {
        quantity: Inputs(encoded, tuple(guess[quantity] for guess in guesses)) for quantity in SCALE
    }


class Models:
    """The time, memory and feasibility models. `without` names parts that a benchmark omits."""

    def __init__(
        self,
        kernel: Kernel,
        tried: Design,
        results: Sequence[Result],
        conditions: Conditions,
        without: frozenset[str] = frozenset(),
    ) -> None:
        # The capacity is at least the highest peak of a trial that ran.
        survived = max(
            (result.peak_bytes or 0 for result in results if result.fate == "ran"), default=0
        )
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
            return Regression(
                kernel, tried[quantity], self.readings[quantity], SCALE[quantity], calibrated
            )

        blamed = np.zeros(len(results), dtype=bool)
        self.readings["memory"] = reading.memory_readings(results, self._capacity, blamed)
        self.memory = fit("memory")
        blamed = (fates == "unknown") & (1 - self._fits(tried) > _BLAME_MEMORY)
        if blamed.any():
            self.readings["memory"] = reading.memory_readings(results, self._capacity, blamed)
            self.memory = fit("memory")
        unexplained = (fates == "unknown") & ~blamed
        if not self._capacity:
            unexplained |= fates == "out_of_memory"
        self.readings["works"] = reading.works_readings(results, unexplained)
        self.time = fit("time")
        self._works = fit("works")

    def chance_to_run(self, points: Design) -> Array:
        if "feasibility" in self._without:
            return self._fits(points)
        mean, deviation = self._works.predict(points["works"])
        return np.asarray(
            self._fits(points) * ndtr(mean / np.hypot(deviation, reading.WORKS_NOISE))
        )

    def _fits(self, points: Design) -> Array:
        """Return the probability that each point fits in memory."""
        if not self._capacity:
            return np.ones(len(points["memory"].encoded))
        mean, deviation = self.memory.predict(points["memory"])
        return np.asarray(
            ndtr((reading.log_gib(self._capacity) - mean) / np.hypot(deviation, 0.03))
        )
