"""Compares generated text by the distribution that each token was chosen from.

The candidate was made to choose the baseline's tokens. Where it would have chosen another and the
distributions agree, that was a near-tie or another random draw.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from outpace.units import count
from outpace.verify.evidence import Array, unpack
from outpace.verify.inference import bounds
from outpace.verify.inference.evidence import Comparison, Generation, Script
from outpace.verify.tolerance import FACTOR

_COLUMNS = 10
_EDGE_SHARE = 0.05
_FEWEST_FOR_AN_EDGE = 4
_Pair = tuple[int, Generation, Generation]


def _paired(baseline: Script, other: Script) -> Iterator[_Pair]:
    for own_number, theirs in enumerate(other.generations):
        number = own_number if other is baseline else theirs.follows
        if number is not None and not baseline.generations[number].is_lone:
            yield number, baseline.generations[number], theirs


def _errors(pairs: list[_Pair]) -> Array:
    """Return each pair's root mean square distance between the sides' distributions.

    Rounding can move one token across the edge of a top-k or top-p cut, so a few steps may differ
    by about the least probability that was kept.
    """
    distances = []
    edges = []
    for _, *sides in pairs:
        ours, theirs = (unpack(side.distributions).reshape(-1, _COLUMNS) for side in sides)
        steps = min(len(ours), len(theirs))
        distances.append(np.linalg.norm(ours[:steps, 1:-1] - theirs[:steps, 1:-1], axis=1))
        edges.append(np.maximum(ours[:steps, -1], theirs[:steps, -1]))
    every = np.concatenate([np.zeros(0), *distances])
    if len(every) >= _FEWEST_FOR_AN_EDGE:
        at_an_edge = np.flatnonzero(every <= 4 * np.concatenate(edges))
        largest = at_an_edge[np.argsort(-every[at_an_edge])]
        every[largest[: math.ceil(_EDGE_SHARE * len(every))]] = 0.0
    parts = np.split(every, np.cumsum([len(part) for part in distances]))[:-1]
    return np.array([math.sqrt(np.mean(part**2)) if len(part) else 0.0 for part in parts])


def _mismatch(ours: Generation, theirs: Generation) -> str:
    """Return how the candidate's generation differs, apart from its distributions."""
    if ours.is_sampled != theirs.is_sampled:
        return "is sampled" if theirs.is_sampled else "is greedy, and the baseline's is sampled"
    # Beside longer rows, a row may run on past its end token.
    shorter = min(ours, theirs, key=lambda side: len(side.tokens))
    if len(ours.tokens) != len(theirs.tokens) and not (shorter.has_ended or shorter.is_cut):
        if shorter is theirs:
            return f"ends after {count(len(theirs.tokens), 'token')}, not {len(ours.tokens):,}"
        if theirs.tokens[: len(ours.tokens)] != ours.tokens:
            return "has other tokens"
    steps = len(shorter.tokens)
    return "has other tokens" if ours.tokens[:steps] != theirs.tokens[:steps] else ""


def _widest_greedy_gap(pairs: list[_Pair]) -> float:
    return max((theirs.widest_gap for _, _, theirs in pairs if not theirs.is_sampled), default=0.0)


def _unmatched(baseline: Script, pairs: list[_Pair]) -> list[Generation]:
    """Return the baseline's generations that the candidate lacks. A greedy repeat is not needed."""
    followed = {number for number, _, _ in pairs}
    known = defaultdict(list)
    for _, ours, _ in pairs:
        known[ours.key].append(ours.tokens)
    return [
        ours
        for number, ours in enumerate(baseline.generations)
        if not (ours.is_lone or number in followed)
        and (ours.is_sampled or ours.tokens not in known[ours.key])
    ]


def compare(baseline: Script, reference: Script, candidate: Script, unit: float) -> Comparison:
    pairs = list(_paired(baseline, candidate))
    total = sum(not generation.is_lone for generation in baseline.generations)
    result = Comparison(compared=len(pairs))
    steady = list(_paired(baseline, reference))
    drift = _errors(steady)
    if bounds.is_unsteady(drift, unit) or len(steady) < total / 2:
        result.doubt = bounds.UNSTEADY
        return result
    errors = _errors(pairs)
    allowed = bounds.allowed(drift, unit)
    result.note_error(float(np.max(errors, initial=0.0)), allowed)
    mismatches = [(n, how) for n, ours, theirs in pairs if (how := _mismatch(ours, theirs))]
    unmatched = _unmatched(baseline, pairs)
    tie = max(bounds.near_tie(unit), FACTOR * _widest_greedy_gap(steady))
    if len(wrong := np.flatnonzero(errors > allowed)):
        result.problem = (
            f"the next token's distribution differs in {len(wrong):,} of "
            f"{count(len(pairs), 'text')}, first in text {pairs[wrong[0]][0] + 1:,}, "
            f"by up to {errors.max():.1e} (allowed {allowed:.1e})"
        )
    elif (gap := _widest_greedy_gap(pairs)) > tie:
        result.problem = (
            f"the greedy text parts where the candidate prefers its token by {gap:.2f} in "
            f"log-probability, and a near-tie is at most {tie:.2f}"
        )
    elif mismatches:
        result.problem = f"text {mismatches[0][0] + 1:,} {mismatches[0][1]}"
    elif unmatched:
        absent = f"{len(unmatched):,} of the baseline's {count(total, 'text')}"
        called = {sample.key for sample in candidate.samples if not sample.is_a_prompt}
        is_unseen = all(generation.key in called for generation in unmatched)
        if baseline.was_stopped or candidate.was_stopped or is_unseen or not candidate.calls:
            result.doubt = f"{absent} could not be followed in the candidate"
        else:
            result.problem = f"{absent} are never generated: prompts are skipped, cut or changed"
    forced = sum(len(theirs.forced) for _, _, theirs in pairs)
    if any(ours.is_sampled for _, ours, _ in pairs):
        result.remark = "the text is sampled, so the distribution at each position was compared" + (
            ". The same seed gives other text than in the baseline" if forced else ""
        )
    elif forced:
        result.remark = f"the greedy text would part at {count(forced, 'near-tie')}"
    return result
