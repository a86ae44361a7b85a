"""Conditions a Gaussian on readings, of which some are only bounds."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.special import log_ndtr

from outpace.search.space import Array, Rows

_SWEEPS = 10
_UNINFORMATIVE_VARIANCE = 1e4


@dataclass(frozen=True)
class Readings:
    rows: Rows
    """The indexes of the points that were observed."""
    values: Array
    sides: Array
    """0 for a measurement; 1 where the truth is above the value, and -1 where it is below."""
    noise: Array

    @classmethod
    def of(
        cls, rows: ArrayLike, values: ArrayLike, sides: ArrayLike, noise: ArrayLike
    ) -> "Readings":
        index = np.asarray(rows, dtype=np.intp)
        arrays = (
            np.broadcast_to(np.asarray(part, float), index.shape) for part in (values, sides, noise)
        )
        return cls(index, *arrays)


class Posterior:
    def __init__(self, mean: Array, covariance: Array, readings: Readings) -> None:
        residuals = readings.values - mean
        variances = readings.noise**2
        if readings.sides.any():
            residuals, variances = _as_measurements(
                covariance, residuals, variances, readings.sides
            )
        self._factor = cholesky(covariance + np.diag(variances), lower=True, check_finite=False)
        self.weights: Array = (
            cho_solve((self._factor, True), residuals) if len(residuals) else residuals
        )
        self.log_evidence = float(
            -residuals @ self.weights / 2 - np.log(np.diag(self._factor)).sum()
        )

    def explained(self, cross: Array) -> Array:
        """Return how much the readings reduce the variance of each point.

        `cross` is the covariance between the points and the readings.
        """
        if not cross.size:
            return np.zeros(len(cross))
        whitened = solve_triangular(self._factor, cross.T, lower=True, check_finite=False)
        return np.asarray((whitened**2).sum(axis=0))


def _as_measurements(
    covariance: Array, bounds: Array, noise: Array, sides: Array
) -> tuple[Array, Array]:
    """Return values and variances in which each bound is replaced by a noisy measurement.

    Expectation propagation finds the measurement that moves the posterior as the bound does.
    """
    censored = sides != 0
    side = sides[sides != 0]
    values = bounds.copy()
    variances = np.where(censored, _UNINFORMATIVE_VARIANCE, noise)
    for _ in range(_SWEEPS):
        factor = cholesky(covariance + np.diag(variances), lower=True)
        inverse = cho_solve((factor, True), np.eye(len(values)))
        # What all the other readings say about each bounded point.
        mean = (values - inverse @ values / np.diag(inverse))[censored]
        variance = np.maximum(1 / np.diag(inverse) - variances, 1e-9)[censored]
        spread = np.sqrt(variance + noise[censored])
        z = np.clip(side * (mean - bounds[censored]) / spread, -30, 30)
        hazard = np.exp(-(z**2) / 2 - log_ndtr(z)) / math.sqrt(2 * math.pi)
        new_value = mean + side * spread / (z + hazard)
        new_variance = np.minimum(
            spread**2 / (hazard * (z + hazard) + 1e-12) - variance, _UNINFORMATIVE_VARIANCE
        )
        # Half a step, since all bounds move at once.
        old = 0.5 / variances[censored]
        new = 0.5 / new_variance
        values[censored] = (old * values[censored] + new * new_value) / (old + new)
        variances[censored] = 1 / (old + new)
    return values, variances
