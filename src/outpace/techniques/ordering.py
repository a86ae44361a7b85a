"""Orders data by a score, with repeated sweeps around the section boundaries (arXiv 2605.30334).

Any later shuffle undoes the order. The defaults are the authors'.
"""

import math
import random
from collections.abc import Iterable, Sequence

from outpace.techniques.samplers import ResumableSampler

__all__ = ["OrderedSampler", "saw", "stair"]


def stair(
    scores: Iterable[float],
    *,
    sections: int = 2,
    ratio: float = 0.225,
    sweeps: int = 3,
    window: int = 1,
    seed: int = 0,
) -> list[int]:
    """Return the indexes in STR order: by rising score, with sweeps around each split.

    On each side of a split, `ratio` of the indexes are dealt into `sweeps` rising sweeps. With a
    `window` above 1, that many neighbours at a time are then shuffled.
    """
    return _shuffled(_order(scores, sections, ratio, sweeps, reverses=False), window, seed)


def saw(
    scores: Iterable[float],
    *,
    sections: int = 3,
    ratio: float = 0.075,
    sweeps: int = 2,
    window: int = 1,
    seed: int = 0,
) -> list[int]:
    """Return the indexes in SAW order: as `stair` does, but every second sweep falls."""
    return _shuffled(_order(scores, sections, ratio, sweeps, reverses=True), window, seed)


class OrderedSampler(ResumableSampler):
    """A sampler that yields `order`, the same in every epoch."""

    def __init__(self, order: Sequence[int], *, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(len(order), rank, ranks)
        self._order = order

    def _at(self, position: int) -> int:
        return int(self._order[position])


def _order(
    scores: Iterable[float], sections: int, ratio: float, sweeps: int, reverses: bool
) -> list[int]:
    values = [float(score) for score in scores]
    if sections < 1 or sweeps < 1 or not 0 <= ratio <= 1:
        raise ValueError(
            "sections and sweeps must be 1 or more and ratio 0 to 1, "
            f"not {sections}, {sweeps} and {ratio}"
        )
    if any(map(math.isnan, values)):
        raise ValueError("scores must not be NaN")
    order = sorted(range(len(values)), key=values.__getitem__)
    reach = round(len(values) * ratio)
    end = 0
    for split in (round(len(values) * section / sections) for section in range(1, sections)):
        start = max(end, split - reach)
        end = min(len(values), split + reach)
        passes = [
            order[start:end][sweep::sweeps][:: -1 if reverses and sweep % 2 else 1]
            for sweep in range(sweeps)
        ]
        order[start:end] = [index for one in passes for index in one]
    return order


def _shuffled(order: list[int], window: int, seed: int) -> list[int]:
    if window < 1:
        raise ValueError(f"window must be 1 or more, not {window}")
    generator = random.Random(seed)
    parts = (order[start : start + window] for start in range(0, len(order), window))
    if window == 1:
        return order
    return [index for part in parts for index in generator.sample(part, len(part))]
