"""Infers the likely cause of a mismatch from its pattern. No verdict depends on these hints."""

import numpy as np

from outpace.verify.case import Runs
from outpace.verify.tolerance import Drift, ratio


def draws_fresh_masks(runs: Runs) -> bool:
    """Return whether only the candidate draws random numbers in its backward pass."""
    return runs.candidate.ranks[0].random_backward and not runs.baseline.ranks[0].random_backward


def of_gradients(drift: Drift, index: int, runs: Runs) -> str:
    """Return the likely cause of the gradients' mismatch at the update with this index."""
    if draws_fresh_masks(runs):
        return "the backward pass draws random numbers, so recomputation uses a fresh dropout mask"
    if _vanished(drift, index):
        return (
            "it gets no gradient, because it is detached, frozen, or inside a reentrant checkpoint"
        )
    if factor := _common_factor(drift, index):
        return (
            f"gradients are {factor:.3g} times as large, "
            "so the loss is scaled, unscaled or clipped differently"
        )
    if runs.baseline.losses()[index] != runs.candidate.losses()[index]:
        errors = ratio(drift.error[index], drift.size[index])
        if np.median(errors) < 0.02 and drift.exceeded[index].mean() > 0.9:
            return (
                "lower precision somewhere, or a small change to the forward pass "
                "or to how the loss is weighted"
            )
        return "the data, the forward pass or the weighting of the loss has changed"
    if len(runs.candidate.ranks) > 1:
        return "the loss agrees, so gradients are not reduced over the ranks as before"
    return "the loss agrees, so the backward pass differs, or gradients are changed after it"


def of_weights(drift: Drift, index: int) -> str:
    """Return the likely cause of the weight updates' mismatch at the update with this index."""
    if _vanished(drift, index):
        return "the step was skipped or deferred"
    if factor := _common_factor(drift, index):
        return f"steps are {factor:.3g} times as large, as under another learning rate"
    return (
        "other gradients or, where those agree, another update rule "
        "or weights changed outside the optimizer"
    )


def _vanished(drift: Drift, index: int) -> bool:
    return bool((drift.candidate_size[index][drift.exceeded[index]] == 0).any())


def _common_factor(drift: Drift, index: int) -> float | None:
    """Return the candidate's scale against the baseline, if that explains almost all the error."""
    size, other, error = (
        np.linalg.norm(values[index]) for values in (drift.size, drift.candidate_size, drift.error)
    )
    return float(other / size) if size and abs(other - size) > 0.98 * error else None
