"""Tries whether a loader's dataset gives a whole batch for a list of indices."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_flatten
from torch.utils.data import IterableDataset, default_collate, default_convert


def is_equal(loader: Any) -> bool:
    """Return whether one index gives the batch that the loader makes sample by sample."""
    dataset = loader.dataset
    is_plain = loader.collate_fn is default_collate and not isinstance(dataset, IterableDataset)
    if not is_plain or (loader.batch_size or 0) < 2:
        return False
    try:
        rows = [len(dataset) - 1 - 7 * number % len(dataset) for number in range(loader.batch_size)]
        whole, form = tree_flatten(default_convert(dataset[rows]))
        apart, usual_form = tree_flatten(default_collate([dataset[row] for row in rows]))
        return form == usual_form and all(
            ours.dtype == theirs.dtype and torch.equal(ours, theirs)
            for ours, theirs in zip(apart, whole)
        )
    except Exception:  # the dataset's own code was not written for lists
        return False
