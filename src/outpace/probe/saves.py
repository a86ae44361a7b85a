"""Sees the checkpoints that a job writes."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from . import imports

listeners: list[Callable[[dict[str, Any]], None]] = []


def install() -> None:
    imports.after("torch", lambda module: _watch(module, "save"))
    imports.after("safetensors.torch", lambda module: _watch(module, "save_file"))


def _watch(module: Any, name: str) -> None:
    save = getattr(module, name)

    @functools.wraps(save)
    def watched(*args: Any, **kwargs: Any) -> Any:
        thing = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
        for listener in listeners if path else ():  # a buffer in memory has no name
            listener({"path": str(path), "values": _values(thing)})
        return save(*args, **kwargs)

    setattr(module, name, watched)


def _values(thing: Any, depth: int = 0) -> int:
    torch = sys.modules["torch"]
    if isinstance(thing, torch.nn.Module):
        thing = thing.state_dict()
    if torch.is_tensor(thing):
        return int(thing.numel())
    parts = thing.values() if isinstance(thing, Mapping) else thing if isinstance(thing, (list, tuple)) else ()
    return sum(_values(part, depth + 1) for part in parts) if depth < 8 else 0
