"""Whether other random draws could explain a failed comparison, so that one without them is fair."""

import math

from outpace.verify.case import Runs
from outpace.verify.causes import draws_fresh_masks
from outpace.verify.verdict import Verdict


def draws_other_amounts(runs: Runs) -> bool:
    """Return whether a forward pass with dropout leaves the random stream elsewhere than the baseline's does."""
    updates = zip(runs.baseline.ranks[0].updates, runs.candidate.ranks[0].updates, strict=False)
    moved = any(ours.random_state != theirs.random_state for ours, theirs in updates)
    return moved and runs.baseline.ranks[0].random_forward and not draws_fresh_masks(runs)


def has_moved(runs: Runs, verdict: Verdict) -> bool:
    """Only the forward pass can show it. Fixing the randomness would hide a fault of the backward pass."""
    failed = {check.name: check.update for check in verdict.checks if check.status == "fail"}
    first = min(filter(None, failed.values()), default=None)
    if first is None or failed.keys() & {"completes", "model", "optimizer"} or draws_fresh_masks(runs):
        return False
    first = min(first, runs.length)
    evaluated = any(batch.evaluated for index in range(first) for batch in runs.baseline.batches(index))
    if not (any(rank.random_forward for rank in runs.baseline.ranks) or (evaluated and "data" in failed)):
        return False
    losses = zip(runs.baseline.losses()[:first], runs.candidate.losses(), strict=False)
    # The state at the start of the next update shows how much this one drew.
    updates = zip(runs.baseline.ranks[0].updates[: first + 1], runs.candidate.ranks[0].updates, strict=False)
    other_loss = any(not math.isclose(ours, theirs, rel_tol=1e-6) for ours, theirs in losses)
    return other_loss or any(ours.random_state != theirs.random_state for ours, theirs in updates)
