"""Sees the checkpoints that a job writes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import imports


def watch(seen: Callable[[dict[str, Any]], None]) -> None:
    def wrap(module: Any, name: str) -> None:
        save = getattr(module, name)

        @functools.wraps(save)
        def watched(*args: Any, **kwargs: Any) -> Any:
            thing, target, *_ = [*args, *kwargs.values()]
            if isinstance(target, (str, os.PathLike)) or hasattr(target, "name"):  # not a buffer in memory
                path = target if isinstance(target, (str, os.PathLike)) else target.name
                seen({"path": str(path), "values": _values(thing)})
            return save(*args, **kwargs)

        setattr(module, name, watched)

    wrap(torch, "save")
    imports.after("safetensors.torch", lambda module: wrap(module, "save_file"))


def _values(thing: Any, depth: int = 0) -> int:
    if isinstance(thing, torch.nn.Module):
        thing = thing.state_dict()
    if torch.is_tensor(thing):
        return int(thing.numel())
    parts = thing.values() if isinstance(thing, Mapping) else thing if isinstance(thing, (list, tuple)) else ()
    return sum(_values(part, depth + 1) for part in parts) if depth < 8 else 0
