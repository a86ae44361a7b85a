"""Tolerances, measured by how far the perturbed baseline drifts from the baseline."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from outpace.verify.case import RULES, Runs
from outpace.verify.evidence import Array, Rank, Sample, unpack

# A 16-projection distance is a chi variable: the ratio of two exceeds 5 about once in 40 million.
# That covers a thousand parameters over a few hundred updates at a false-alarm rate under 1%, and the running
# maximum and the pooled floor below only lower it.
FACTOR = 5.0
_LOOK_AHEAD = 2
_INHERITED = 4.0
_MOST_AT_FIRST = 0.5
_FLIPS = 3
_FEWEST_TO_PERSIST = 3
_FINGERPRINT = 17
_EXPERT = re.compile(r"(experts?[._])\d+")
Table = Callable[[Rank, list[str], int], Array]


def envelope(errors: Array, steered: bool = False) -> Array:
    """Return the running maximum over updates, a little ahead: two runs need not start to drift on the same one.

    Steered runs do not drift, so any update's error may come at any other.
    """
    highest = np.maximum.accumulate(np.nan_to_num(errors, nan=0.0, posinf=0.0), axis=0)
    ahead = len(highest) if steered else _LOOK_AHEAD
    return highest[np.minimum(np.arange(len(highest)) + ahead, len(highest) - 1)]


def inheritance(runs: Runs) -> Array:
    """Return, by update, how much further than usual the passes of free runs may differ.

    One sign that flips in an update moves every later pass, and the perturbed run need not have had such a flip.
    So where steered runs judge the passes, free ones only have to show that nothing gross happens on real gradients.
    """
    return np.where(np.arange(runs.length) > 0, _INHERITED if runs.also_steered else 1.0, 1.0)


def ratio(top: Array, bottom: Array) -> Array:
    return np.asarray(np.divide(top, bottom, out=np.zeros(np.broadcast(top, bottom).shape), where=bottom > 0))


def _median(values: Array, rows: NDArray[np.bool_]) -> Array:
    return np.asarray(np.median(values[rows] if rows.any() else values, axis=0))


def gradients(rank: Rank, names: list[str], length: int) -> Array:
    """Projections by update and parameter. No gradient counts as a zero one."""
    table = np.zeros((length, len(names), _FINGERPRINT))
    for row, update in zip(table, rank.updates, strict=False):
        for column, name in enumerate(names):
            if name in update.gradients:
                row[column] = unpack(update.gradients[name])
    return table[..., 1:]


def weight_updates(rank: Rank, names: list[str], length: int) -> Array:
    table = np.zeros((length, len(names), _FINGERPRINT))
    latest: dict[str, Array] = {}
    for row, update in zip(table, rank.updates, strict=False):
        latest |= {name: unpack(packed) for name, packed in update.initial.items()}
        for column, name in enumerate(names):
            if name in update.weights:
                now = unpack(update.weights[name])
                row[column], latest[name] = now - latest.get(name, now), now
    return table[..., 1:]


def whole_drift(runs: Runs, table: Table = gradients) -> Array:
    """By update, the perturbed run's distance over all parameters, as a share.

    Unlike one number's drift it cannot be small by luck, so it also bounds norms and what is evaluated.
    """
    names = list(runs.baseline.ranks[0].parameters)
    ours, moved = (table(audit.ranks[0], names, runs.length) for audit in (runs.baseline, runs.perturbed))
    shares = ratio(np.linalg.norm(moved - ours, axis=(1, 2)), np.linalg.norm(ours, axis=(1, 2)))
    return np.asarray(np.maximum(envelope(shares, runs.steered), runs.unit) * inheritance(runs))


@dataclass(frozen=True)
class Drift:
    """Lengths by update and parameter."""

    names: list[str]
    size: Array
    candidate_size: Array
    error: Array
    allowed: Array

    @classmethod
    def of(cls, names: list[str], baseline: Array, perturbed: Array, candidate: Array, runs: Runs) -> "Drift":
        # Routing flips on rounding, which moves tokens between a layer's experts: judge them as one.
        pooled = [_EXPERT.sub(r"\1*", name) for name in names]
        groups = {name: index for index, name in enumerate(dict.fromkeys(pooled))}

        def lengths(values: Array) -> Array:
            squares = np.zeros((len(groups), len(values)))
            np.add.at(squares, [groups[name] for name in pooled], np.square(values).sum(-1).T)
            return np.asarray(np.sqrt(squares.T))

        size, measured = lengths(baseline), lengths(perturbed - baseline)
        shares = [np.median(row[row > 0]) if (row > 0).any() else 0.0 for row in ratio(measured, size)]
        typical = np.maximum(envelope(np.array(shares), runs.steered), runs.unit)[:, None]
        # A gradient that is zero in exact arithmetic is pure rounding noise, of any relative size.
        noise = 2.0**-24 * np.linalg.norm(size, axis=1, keepdims=True)
        allowed = FACTOR * np.maximum(envelope(measured, runs.steered), np.maximum(typical * size, noise))
        error = lengths(candidate - baseline)
        if runs.steered:
            # One flipped ReLU or route widens the bound for all updates. An error in most of them is no such flip.
            seen = np.asarray(size.any(axis=1))
            usual = FACTOR * np.maximum(_median(measured, seen), noise)
            usual = np.maximum(usual, FACTOR * max(float(_median(np.array(shares), seen)), runs.unit) * size)
            persists = (error > usual).sum(axis=0) > max(seen.sum() / 2, _FEWEST_TO_PERSIST)
            allowed = np.where(persists, np.minimum(usual, allowed), allowed)
        return cls(list(groups), size, lengths(candidate), error, allowed)

    def allowing_sign_flips(self, elements: dict[str, int], unit: float) -> "Drift":
        """Adam steps an element by the sign of its gradient, and 16-bit rounding flips about `unit` of the signs.

        Each flip moves its element by two steps. A small tensor may have a few where the perturbed run had none.
        """
        counts = np.array([elements.get(name, np.inf) for name in self.names])
        return replace(self, allowed=np.maximum(self.allowed, 2 * np.sqrt(_FLIPS / counts + unit) * self.size))

    def allowing_rounded_steps(self, elements: dict[str, int]) -> "Drift":
        """Allow a few elements' steps to each tensor in `elements`, which are those stored in 16 bits.

        A step under half a weight's last bit is lost, so a norm's large weights may stand still in the baseline and
        in the perturbed run, while one of the candidate's moves. The tensor that moves most shows how large a step is.
        """
        counts = np.array([elements.get(name, np.inf) for name in self.names])
        step = (self.size / np.sqrt(counts)).max(axis=1, keepdims=True)
        return replace(self, allowed=np.maximum(self.allowed, FACTOR * np.sqrt(_FLIPS) * step * np.isfinite(counts)))

    @property
    def exceeded(self) -> Array:
        return np.asarray(~(self.error <= self.allowed))

    def typical(self, values: Array) -> Array:
        """For each update with any evidence, the median share of a parameter's own size."""
        shares = ratio(values, self.size)
        return np.array([np.median(row[size > 0]) for row, size in zip(shares, self.size, strict=True) if size.any()])


def sample_errors(first: list[Sample], second: list[Sample]) -> Array | None:
    """By update, how far two runs' sampled gradients and weight updates differ. None if they don't line up."""
    length = min(len(first), len(second))
    errors = np.zeros((length, 2))
    for column, key in enumerate(("sampled_gradients", "sampled_weights")):
        previous: tuple[Array, Array] | None = None
        for index in range(length):
            now = ours, theirs = unpack(getattr(first[index], key)), unpack(getattr(second[index], key))
            if ours.shape != theirs.shape:
                return None
            if column:
                before = previous if previous and previous[0].shape == ours.shape else now
                ours, theirs, previous = ours - before[0], theirs - before[1], now
            size = max(np.linalg.norm(ours), np.linalg.norm(theirs))
            errors[index, column] = np.linalg.norm(ours - theirs) / size if size != 0 else 0.0
    return errors


def first_sample_departure(first: list[Sample], second: list[Sample], runs: Runs, rules: int = RULES) -> int | None:
    """The first update at which two runs' light fingerprints differ by more than rounding explains."""
    errors = sample_errors(first, second)
    measured = sample_errors([*runs.baseline.ranks[0].updates], [*runs.perturbed.ranks[0].updates])
    if errors is None or measured is None:
        return 1
    length = min(len(errors), len(measured))
    allowed = FACTOR * np.maximum(envelope(measured), runs.unit)[:length]
    # Pretrained 16-bit models can drift so fast that this would allow anything. At first the weights are the same.
    if rules > 1:
        allowed[:1, 0] = np.minimum(allowed[:1, 0], _MOST_AT_FIRST)
    departed = ~(errors[:length] <= allowed).all(axis=1)
    return int(departed.argmax()) + 1 if departed.any() else None
