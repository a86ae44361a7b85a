"""Turns the trials of other jobs into advice for this one.

Where the prior was wrong for them, it may be wrong here too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outpace.search.gaussian import Posterior, Readings
from outpace.search.kernel import Kernel
from outpace.search.models import SCALE, Conditions, Design, Guess, Models, Quantity, design
from outpace.search.regression import SCALES, Advice, Inputs
from outpace.search.results import Result
from outpace.search.space import UNSET, Array, Columns

_DISAGREEMENT = 0.6
_FADE = 4
"""The effects that the prior does not model correlate by this power of the similarity."""


@dataclass(frozen=True)
class PastStudy:
    """One earlier search."""

    name: str
    similarity: float
    """The correlation expected between its effects and this job's. Below 1."""
    columns: Columns
    guess: Guess
    results: Sequence[Result]
    conditions: Conditions
    kinship: Sequence[float]
    """Its correlation with each past study in use. Studies that are alike count as one."""

    @property
    def winner(self) -> dict[str, float]:
        """The codes of its fastest verified trial."""
        speeds = [
            (result.speed or 0.0) * (result.fate == "ran" and result.verified)
            for result in self.results
        ]
        if not any(speeds):
            return {}
        return {key: codes[np.argmax(speeds)] for key, codes in self.columns.items()}


class Transfer:
    def __init__(self, vocabulary: Columns, sources: Sequence[PastStudy]) -> None:
        everyone = [vocabulary, *(source.columns for source in sources)]
        keys = dict.fromkeys(key for columns in everyone for key in columns)
        self._kernel = Kernel(
            {key: np.concatenate([c.get(key, [UNSET]) for c in everyone]) for key in keys}
        )
        designs: list[Design] = [design(self._kernel.encode(s.columns), s.guess) for s in sources]
        models = [
            Models(self._kernel, d, s.results, s.conditions)
            for d, s in zip(designs, sources, strict=True)
        ]
        similarities = np.array([source.similarity for source in sources])
        values, vectors = np.linalg.eigh([source.kinship for source in sources])
        kinship = vectors * np.maximum(values, 0.02) @ vectors.T
        self._pools = {
            q: _Pool(
                self._kernel,
                q,
                [d[q] for d in designs],
                [m.readings[q] for m in models],
                similarities,
                kinship,
            )
            for q in SCALE
        }

    def guess(self, columns: Columns, prior: Guess) -> Guess:
        encoded = self._kernel.encode(columns)
        return {
            quantity: pool.advice(encoded, prior[quantity])
            for quantity, pool in self._pools.items()
        }


class _Pool:
    """A model of one quantity, fitted to all past studies.

    Corrections to the prior's own constants transfer better than the effects that it does not
    model.
    """

    def __init__(
        self,
        kernel: Kernel,
        quantity: Quantity,
        inputs: list[Inputs],
        readings: list[Readings],
        similarities: Array,
        kinship: Array,
    ) -> None:
        read = [points[found.rows] for points, found in zip(inputs, readings, strict=True)]
        owner = np.concatenate(
            [np.full(len(found.rows), index) for index, found in enumerate(readings)]
        )
        self._kernel = kernel
        self._encoded = np.vstack([points.encoded for points in read])
        self._doubts = np.vstack([points.advice[0].doubts for points in read])
        mean = np.concatenate([points.advice[0].mean for points in read])
        parts = (
            np.concatenate([getattr(found, part) for found in readings])
            for part in ("values", "sides", "noise")
        )
        pooled = Readings.of(owner, *parts)
        same = owner[:, None] == owner
        shared = similarities[owner]
        correlation = kinship[np.ix_(owner, owner)]
        offsets = same * np.array([points.advice[0].offset ** 2 for points in read])[owner]
        likeness = kernel(self._encoded, self._encoded)
        doubted = self._doubts @ self._doubts.T

        def covariance(factor: float) -> Array:
            return np.asarray(
                correlation**_FADE * (SCALE[quantity] * factor) ** 2 * likeness
                + correlation * doubted
                + offsets
            )

        fits = {
            f: Posterior(mean, covariance(f), pooled)
            for f in (SCALES if quantity == "time" else (1.0,))
        }
        factor = max(fits, key=lambda f: fits[f].log_evidence - math.log(f) ** 2 / 2)
        self._scale = SCALE[quantity] * factor
        # The first column is for all studies together, and each further one for a single study.
        self._faded = shared ** (_FADE - 1)
        self._weights = np.zeros((len(owner), 1 + len(read)))
        self._weights[:, 0] = shared * fits[factor].weights
        whole = covariance(factor)
        for index, found in enumerate(readings):
            own = owner == index
            alone = Posterior(mean[own], whole[np.ix_(own, own)], found)
            self._weights[own, 1 + index] = similarities[index] * alone.weights

    def advice(self, encoded: Array, prior: Advice) -> Advice:
        cross = (
            self._scale**2 * self._kernel(encoded, self._encoded) * self._faded
            + prior.doubts @ self._doubts.T
        )
        shifts = cross @ self._weights
        # A coefficient for each study lets this job's trials tell which of them to follow.
        doubts = _DISAGREEMENT * shifts[:, 1:] / math.sqrt(shifts.shape[1] - 1)
        return Advice(shifts[:, 0], doubts)
