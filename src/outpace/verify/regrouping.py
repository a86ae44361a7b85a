"""Compares models whose parameters are joined, split or rearranged.

Both sides are audited again with those parameters' elements identified by their first values. The
fingerprints of each module's regrouped parameters then add up to the same on both sides.
"""

import base64
import math
import re
from collections import defaultdict

import numpy as np

from outpace.verify import precision
from outpace.verify.evidence import Array, Audit, Packed, Parameter, Rank, Rule, Update, unpack

_SAME_VALUES = 1e-4
_SAME_DISTRIBUTION = 0.1
_ROUNDED = 0.3
"""How far storing weights in another format, even in 4 bits, may move them."""


def first_values(rank: Rank) -> dict[str, Array]:
    return {
        name: unpack(packed) for update in rank.updates for name, packed in update.initial.items()
    }


def regrouped(baseline: Audit, candidate: Audit) -> tuple[tuple[str, str], ...]:
    """Return the names and shapes of the parameters that may hold the same values in other places.

    The result is empty if there are none, or if the values cannot be the same.
    """
    if _gap(baseline, candidate) > _SAME_VALUES or _biases_hold_other_values(baseline, candidate):
        return ()
    sides = unmatched(baseline, candidate)
    return tuple(sorted({(name, str(p.shape)) for side in sides for name, p in side.items()}))


def is_drawn_differently(baseline: Audit, candidate: Audit) -> bool:
    """Return whether regrouping has changed the draws, so that other parameters start elsewhere."""
    if not (baseline.ranks and candidate.ranks) or _gap(baseline, candidate) > _SAME_DISTRIBUTION:
        return False
    ours, theirs = unmatched(baseline, candidate)
    shapes = [sorted(parameter.shape for parameter in side.values()) for side in (ours, theirs)]
    is_redrawn = any(name in theirs and theirs[name].shape == p.shape for name, p in ours.items())
    return shapes[0] != shapes[1] and (is_redrawn or _biases_hold_other_values(baseline, candidate))


def is_bias(name: str) -> bool:
    return bool(re.search(r"bias|(^|[._])b\d*$", name))


def _biases_hold_other_values(baseline: Audit, candidate: Audit) -> bool:
    """Return whether the same draws are shared out differently among weights and biases.

    They are if one layer draws all its weights first, where each of several drew its bias in turn.
    """
    biases = [
        {name: p for name, p in side.items() if is_bias(name)}
        for side in unmatched(baseline, candidate)
    ]
    moved = _SAME_VALUES < _gap(baseline, candidate, biases) < math.inf
    return moved and _gap(baseline, candidate) <= _SAME_VALUES


def unmatched(baseline: Audit, candidate: Audit) -> list[dict[str, Parameter]]:
    """Return each side's parameters that the other lacks, or holds with other first values."""
    ours = baseline.ranks[0]
    theirs = candidate.ranks[0]
    rounding = _SAME_VALUES if precision.store_alike(baseline, candidate) else _ROUNDED
    before = first_values(ours)
    after = first_values(theirs)

    def is_matched(name: str) -> bool:
        if ours.parameters[name].shape != theirs.parameters[name].shape:
            return False
        if name not in before or name not in after:
            return True
        return bool(np.linalg.norm(before[name] - after[name]) <= rounding * before[name][0])

    matched = set(filter(is_matched, ours.parameters.keys() & theirs.parameters.keys()))
    return [
        {name: p for name, p in rank.parameters.items() if name not in matched}
        for rank in (ours, theirs)
    ]


def _gap(
    baseline: Audit, candidate: Audit, sides: list[dict[str, Parameter]] | None = None
) -> float:
    """Return how far the norms of the sides' unmatched first values differ, as a share.

    It is infinite if the sides do not have the same number of such values.
    """
    ranks = baseline.ranks[0], candidate.ranks[0]
    sides = sides or unmatched(baseline, candidate)
    if not sides[0] or _elements(sides[0]) != _elements(sides[1]):
        return math.inf
    ours, theirs = (
        math.hypot(*(values[0] for name, values in first_values(rank).items() if name in side))
        for rank, side in zip(ranks, sides, strict=True)
    )
    return abs(ours - theirs) / max(ours, theirs, 1e-30)


def _elements(parameters: dict[str, Parameter]) -> list[int]:
    """Return the number of trainable elements, and that of the frozen."""
    return [
        sum(math.prod(p.shape) for p in parameters.values() if p.trainable == trainable)
        for trainable in (True, False)
    ]


def pooled(baseline: Audit, perturbed: Audit, candidate: Audit) -> tuple[Audit, Audit, Audit]:
    """Return the audits with each module's regrouped parameters as one parameter."""
    if not (baseline.ranks and candidate.ranks and baseline.ranks[0].by_value):
        return baseline, perturbed, candidate
    ours, theirs = _pools(baseline.ranks[0], candidate.ranks[0])

    def with_pools(audit: Audit, pools: dict[str, str]) -> Audit:
        return audit.model_copy(update={"ranks": [_rank(rank, pools) for rank in audit.ranks]})

    return with_pools(baseline, ours), with_pools(perturbed, ours), with_pools(candidate, theirs)


def _pools(*ranks: Rank) -> list[dict[str, str]]:
    """Name each side's regrouped parameters after the innermost module that both sides share.

    If that does not put as many elements into each pool on both sides, there is only one pool.
    """
    ours, theirs = ({m for name in rank.by_value for m in _modules(name)} for rank in ranks)
    for shared in (ours & theirs, {""}):
        pools = [{name: _pool(name, rank, shared) for name in rank.by_value} for rank in ranks]
        sizes = [
            {pool: parameter.shape for pool, parameter in _parameters(rank, names).items()}
            for rank, names in zip(ranks, pools, strict=True)
        ]
        if sizes[0] == sizes[1]:
            break
    return pools


def _modules(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


def _pool(name: str, rank: Rank, shared: set[str]) -> str:
    module = max((m for m in _modules(name) if m in shared), key=len, default="")
    kind = "weights" if rank.parameters[name].trainable else "frozen weights"
    return f"the regrouped {kind} of {module or 'the model'}"


def _parameters(rank: Rank, pools: dict[str, str]) -> dict[str, Parameter]:
    found = {name: p for name, p in rank.parameters.items() if name not in pools}
    for name, pool in sorted(pools.items(), key=lambda entry: entry[1]):
        parameter = rank.parameters[name]
        elements = math.prod(parameter.shape) + (found[pool].shape[0] if pool in found else 0)
        found[pool] = parameter.model_copy(update={"shape": [elements]})
    return found


def _rank(rank: Rank, pools: dict[str, str]) -> Rank:
    changes = {
        "parameters": _parameters(rank, pools),
        "updates": [_update(update, pools) for update in rank.updates],
        "by_value": sorted(set(pools.values())),
    }
    return rank.model_copy(update=changes)


def _update(update: Update, pools: dict[str, str]) -> Update:
    tables = {
        key: _added(getattr(update, key), pools) for key in ("gradients", "weights", "initial")
    }
    return update.model_copy(update={**tables, "steps": _by_size(update.steps)})


def _added(fingerprints: dict[str, Packed], pools: dict[str, str]) -> dict[str, Packed]:
    found = {name: packed for name, packed in fingerprints.items() if name not in pools}
    parts = defaultdict(list)
    for name in fingerprints.keys() & pools.keys():
        parts[pools[name]].append(fingerprints[name])
    for pool, packed in parts.items():
        rows = np.array([unpack(each) for each in sorted(packed)])
        whole = np.array([np.linalg.norm(rows[:, 0]), *rows[:, 1:].sum(axis=0)], dtype="<f8")
        found[pool] = base64.b64encode(whole.tobytes()).decode()
    return found


def _by_size(rules: list[Rule]) -> list[Rule]:
    """Return the rules with their parameters named by the number of elements, not by shapes."""
    renamed = [rule.model_copy(update={"parameters": str(rule.elements)}) for rule in rules]
    return sorted(renamed, key=lambda rule: (rule.elements, rule.rule, repr(rule.values)))
