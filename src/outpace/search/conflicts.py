"""Finds which settings, alone or together, make trials fail.

A combination is cleared once a trial that contains it has passed. A failure's suspects are its
smallest combinations that are not cleared. A suspect is banned once it is the last one left, and
its failures have nothing else in common.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from outpace.search.space import Array, Rows

Combination = frozenset[tuple[int, int]]
"""Pairs of a dimension and the index of its value."""
_ODDS = {1: 0.1, 2: 0.01}
_ODDS_OF_MORE = 0.002
_MOST_FOR_TRIPLES = 12
_LIKELY = 0.3
_MOST_OF_OTHER_AMOUNTS = 0.95


@dataclass(frozen=True)
class Conflicts:
    banned: list[Combination]
    suspects: dict[Combination, float]
    """The probability that each suspect is a cause."""
    by_setting: "tuple[Rows, Conflicts] | None" = None
    """A cap on each dimension's index, and the conflicts found with the indexes so capped."""

    @property
    def unconfirmed(self) -> list[Combination]:
        """The likely suspects, which a trial of their own would settle."""
        return sorted(
            (c for c, chance in self.suspects.items() if chance > _LIKELY),
            key=lambda c: -self.suspects[c],
        )

    def chance_to_pass(self, rows: Rows) -> Array:
        chance = np.ones(len(rows))
        banned = [(combination, 1.0) for combination in self.banned]
        for combination, blame in [*self.suspects.items(), *banned]:
            dimensions, values = zip(*combination, strict=True)
            chance[(rows[:, dimensions] == values).all(axis=1)] *= 1 - blame
        if self.by_setting:
            highest, coarse = self.by_setting
            others = np.maximum(
                coarse.chance_to_pass(np.minimum(rows, highest)), 1 - _MOST_OF_OTHER_AMOUNTS
            )
            chance = np.minimum(chance, others)
        return chance


def changes(row: Rows) -> Combination:
    """Return the values in which a row differs from the baseline."""
    return frozenset((dimension, int(index)) for dimension, index in enumerate(row) if index)


def attribute(failed: Rows, passed: Rows) -> Conflicts:
    """Return the combinations that are to blame for the `failed` trials."""
    cleared = [changes(row) for row in passed]
    small = {
        frozenset(c)
        for found in cleared
        for size in (1, 2)
        for c in itertools.combinations(found, size)
    }
    failures = {failure: _suspects(failure, small, cleared) for failure in map(changes, failed)}
    last = dict.fromkeys(suspects[0] for suspects in failures.values() if len(suspects) == 1)
    banned = [
        c
        for c in last
        if frozenset.intersection(*(failure for failure in failures if c <= failure)) == c
    ]
    unexplained = [
        found
        for failure, found in failures.items()
        if found and not any(b <= failure for b in banned)
    ]
    return Conflicts(banned, _blame(unexplained))


def attribute_to_settings(failed: Rows, passed: Rows, amounts: list[bool]) -> Conflicts:
    """Attribute failures as `attribute` does, and also to a numeric setting as a whole.

    `amounts` marks the numeric dimensions. A result that is wrong at one amount, say of the
    micro-batch, is probably wrong at the others too. That lowers their chance, but bans nothing.
    """
    highest = np.where(amounts, 1, np.iinfo(np.intp).max)
    coarse = attribute(np.minimum(failed, highest), np.minimum(passed, highest))
    return replace(attribute(failed, passed), by_setting=(highest, coarse))


def _suspects(
    failure: Combination, small: set[Combination], cleared: list[Combination]
) -> list[Combination]:
    found: list[Combination] = []
    for size in (1, 2):
        groups = map(frozenset, itertools.combinations(sorted(failure), size))
        found += [
            group
            for group in groups
            if group not in small and not any(c < group for c in found if len(c) == 1)
        ]
    if found:
        return found
    if len(failure) <= _MOST_FOR_TRIPLES:
        triples = map(frozenset, itertools.combinations(sorted(failure), 3))
        found = [triple for triple in triples if not any(triple <= other for other in cleared)]
    # If a trial that passed contains the whole failure, then the failure lacked one of that trial's
    # other settings, and no part of it is to blame.
    if found:
        return found
    if not failure or any(failure <= other for other in cleared):
        return []
    return [failure]


def _blame(failures: list[list[Combination]]) -> dict[Combination, float]:
    """Return the probability that each suspect is a cause, leaving out the unlikely ones.

    Each failure has at least one cause among its suspects. Belief propagation shares out the blame.
    """
    index = {
        suspect: column for column, suspect in enumerate(dict.fromkeys(itertools.chain(*failures)))
    }
    holds = np.zeros((len(failures), len(index)), dtype=bool)
    for row, suspects in enumerate(failures):
        holds[row, [index[suspect] for suspect in suspects]] = True
    prior = np.log([_ODDS.get(len(suspect), _ODDS_OF_MORE) for suspect in index])
    support = np.zeros(holds.shape)
    for _ in range(8):
        innocent = holds * -np.logaddexp(0, prior + support.sum(axis=0) - support)
        by_others = -np.expm1(innocent.sum(axis=1, keepdims=True) - innocent)
        support = (support - holds * np.log(np.maximum(by_others, 1e-4))) / 2
    chance = 1 - np.exp(-np.logaddexp(0, prior + support.sum(axis=0)))
    return {
        suspect: min(float(chance[column]), 0.999)
        for suspect, column in index.items()
        if chance[column] > 0.02
    }
