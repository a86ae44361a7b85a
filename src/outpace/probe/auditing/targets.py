"""Finds the labels and other targets that torch's losses were given, in the graph of a loss."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from .. import device

_MOST_NODES = 256


def of(losses: list[Any]) -> list[tuple[str, int, float, float]]:
    """Return each target's kind, its number of values, their sum and the sum of their sizes."""
    found = []
    pending = deque(loss.grad_fn for loss in losses)
    visited: set[Any] = set()
    while pending and len(visited) < _MOST_NODES:
        node = pending.popleft()
        if node is None or node in visited:
            continue
        visited.add(node)
        saved = getattr(node, "_raw_saved_target", None)
        if saved is None:
            pending.extend(earlier for earlier, _ in node.next_functions)
        # Reading a target that checkpointing has dropped would run the forward pass again.
        elif getattr(saved, "unpack_hook", True) is None and not node._saved_target.requires_grad:
            found.append(_summary(node))
    return found


def _summary(node: Any) -> tuple[str, int, float, float]:
    values = device.local(node._saved_target).cpu()
    kind = "values" if values.is_floating_point() else "classes"
    if kind == "classes":
        # torch gives the index without its sign.
        ignored = (getattr(node, "_saved_ignore_index", -100) + (1 << 63)) % (1 << 64) - (1 << 63)
        kept = values[values != ignored]
        values = torch.sin(kept.double() * 12.9898 + 1)  # so that other classes have another sum
    values = values.double()
    return kind, values.numel(), float(values.sum()), float(values.abs().sum())
