"""Compares the labels and other targets that go to a loss, however they are batched."""

import numpy as np

from outpace.verify.evidence import Array, Audit

_EXACT = 1e-9


def first_difference(first: Audit, second: Audit, allowed: float) -> int | None:
    """Return the first update whose targets differ, by more than a share `allowed` of their size.

    An update is skipped if the sides have other numbers of targets, as when one computes its loss
    by hand, or if a model ran without gradients, and so may have made them.
    """
    for index in range(min(first.length, second.length)):
        if any(batch.evaluated for audit in (first, second) for batch in audit.batches(index)):
            continue
        for kind, share in (("classes", _EXACT), ("values", allowed)):
            ours, theirs = (_totals(audit, index, kind) for audit in (first, second))
            if ours[0] == theirs[0] and np.abs(ours - theirs).max() > share * ours[2]:
                return index + 1
    return None


def _totals(audit: Audit, index: int, kind: str) -> Array:
    rows = [row[1:] for batch in audit.batches(index) for row in batch.targets if row[0] == kind]
    return np.asarray(np.reshape(rows, (-1, 3)).sum(axis=0), dtype=np.float64)
