"""Picks the earlier searches that bear on a job, and sets up its search with them."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from outpace.experience.priors import CataloguePrior
from outpace.experience.study import Profile, Record, Study
from outpace.search.beliefs import Problem
from outpace.search.models import Conditions
from outpace.search.space import Space, code
from outpace.search.transfer import Source

_MOST_STUDIES, _MOST_RECORDS = 8, 320
_LEAST_SIMILARITY, _OF_THE_SAME_JOB = 0.25, 0.95
_A_DOUBLING = {"parameters": 0.1, "devices": 0.06, "sequence_length": 0.04, "global_batch": 0.03}
_A_DIFFERENCE = {"device": 0.25, "dtype": 0.1, "stack": 0.1, "devices_per_node": 0.05, "versions": 0.03}


@dataclass(frozen=True)
class Entry:
    """A study whose records are read only if it is chosen."""

    profile: Profile
    keys: Sequence[str]
    load: Callable[[], Study]

    @classmethod
    def of(cls, study: Study) -> "Entry":
        return cls(study.profile, study.keys, lambda: study)


def problem(profile: Profile, space: Space, known: Iterable[Entry] = (), trial_seconds: float | None = None) -> Problem:
    keys = set(space.vocabulary)
    rated = ((similarity(profile, keys, entry), entry) for entry in known)
    chosen = heapq.nlargest(_MOST_STUDIES, (p for p in rated if p[0] >= _LEAST_SIMILARITY), key=lambda pair: pair[0])
    sources = []
    for rating, entry in chosen:
        kinship = [1.0 if other is entry else similarity(entry.profile, set(entry.keys), other) for _, other in chosen]
        sources.append(_source(entry.load(), rating, kinship, _MOST_RECORDS // len(chosen)))
    return Problem(space, CataloguePrior(profile, space.vocabulary), _conditions(profile), sources, trial_seconds)


def similarity(profile: Profile, keys: set[str], entry: Entry) -> float:
    """Zero for a study that is not compatible: another kind of device, or no setting in common."""
    other, shared = entry.profile, len(keys.intersection(entry.keys))
    if not shared or other.on_cpu != profile.on_cpu:
        return 0.0
    distance = sum(cost for name, cost in _A_DIFFERENCE.items() if getattr(profile, name) != getattr(other, name))
    for name, cost in _A_DOUBLING.items():
        ours, theirs = getattr(profile, name), getattr(other, name)
        distance += cost * (abs(math.log2(ours / theirs)) if ours and theirs else 2 * (ours != theirs))
    distance += 0.05 * min(4, sum(other.traits.get(name) != value for name, value in profile.traits.items()))
    overlap = shared / (len(keys) + len(entry.keys) - shared)
    return float(_OF_THE_SAME_JOB * math.exp(-distance) * overlap**0.25)


def _conditions(profile: Profile) -> Conditions:
    return Conditions(profile.capacity_bytes, max(profile.noise, 0.01), has_baseline=bool(profile.peak_bytes))


def _source(study: Study, rating: float, kinship: list[float], most: int) -> Source:
    records = _thinned(study.records, most)
    columns = {key: np.array([code(record.settings.get(key)) for record in records]) for key in study.keys}
    guess = CataloguePrior(study.profile, columns)(columns)
    results = [record.result for record in records]
    return Source(study.name, rating, columns, guess, results, _conditions(study.profile), kinship)


def _thinned(records: list[Record], most: int) -> list[Record]:
    """The first, which is a run's baseline, the fastest, and an even share of the others."""
    if len(records) <= most:
        return records
    ranked = sorted(records[1:], key=lambda record: -(record.result.speed or 0))
    best = most // 4
    return [records[0], *ranked[:best], *(ranked[int(i)] for i in np.linspace(best, len(ranked) - 1, most - best - 1))]
