"""Decides whether other random draws could explain a failed comparison.

If they could, it is fair to compare the sides again with fixed randomness.
"""

import math

from outpace.verify.case import Runs
from outpace.verify.causes import draws_fresh_masks
from outpace.verify.verdict import Verdict


def draws_other_amounts(runs: Runs) -> bool:
    """Return whether a forward pass with dropout leaves the sides in different random states."""
    updates = zip(runs.baseline.ranks[0].updates, runs.candidate.ranks[0].updates, strict=False)
    moved = any(ours.random_state != theirs.random_state for ours, theirs in updates)
    return moved and runs.baseline.ranks[0].random_forward and not draws_fresh_masks(runs)


def may_draw_other_samples(runs: Runs, verdict: Verdict) -> bool:
    """Return whether the samples could differ only in the order in which their noise is drawn."""
    failed = {check.name for check in verdict.checks if check.status == "fail"}
    if "data" not in failed or failed & {"completes", "work", "model", "optimizer"}:
        return False
    ours, theirs = (
        len({update.random_state for update in audit.ranks[0].updates[: runs.length]})
        for audit in (runs.baseline, runs.candidate)
    )
    return ours == theirs == runs.length and any(b.values for b in runs.baseline.batches(0))


def has_moved(runs: Runs, verdict: Verdict) -> bool:
    """Return whether a shifted random stream could explain the verdict's failures.

    Only the forward pass counts: fixing the randomness would hide a fault of the backward pass.
    """
    failed = {check.name: check.update for check in verdict.checks if check.status == "fail"}
    first = min(filter(None, failed.values()), default=None)
    if (
        first is None
        or failed.keys() & {"completes", "model", "optimizer"}
        or draws_fresh_masks(runs)
    ):
        return False
    first = min(first, runs.length)
    evaluated = any(
        batch.evaluated for index in range(first) for batch in runs.baseline.batches(index)
    )
    if not (
        any(rank.random_forward for rank in runs.baseline.ranks) or (evaluated and "data" in failed)
    ):
        return False
    losses = zip(runs.baseline.losses()[:first], runs.candidate.losses(), strict=False)
    # The state at the start of the next update shows how much this one drew.
    updates = zip(
        runs.baseline.ranks[0].updates[: first + 1], runs.candidate.ranks[0].updates, strict=False
    )
    other_loss = any(not math.isclose(ours, theirs, rel_tol=1e-6) for ours, theirs in losses)
    return other_loss or any(ours.random_state != theirs.random_state for ours, theirs in updates)
