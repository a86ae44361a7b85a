"""Sees the checkpoints that a job writes."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import imports, pipelines

listeners: list[Callable[[dict[str, Any]], None]] = []
_inside: list[str] = []


def install() -> None:
    imports.after("torch", lambda module: _watch(module, "save"))
    imports.after("safetensors.torch", lambda module: _watch(module, "save_file"))
    for package in ("lightning.fabric", "lightning_fabric"):  # it saves to memory first
        imports.after(f"{package}.utilities.cloud_io", lambda module: _watch(module, "_atomic_save"))
    imports.after("torch.distributed.checkpoint.state_dict_saver", _watch_sharded)


@contextlib.contextmanager
def as_one(path: Any, values: int | None = None) -> Iterator[None]:
    """The files that are written inside are parts of one checkpoint."""
    _inside.append(str(path))
    try:
        if values is not None:
            _tell(path, values)
        yield
    finally:
        _inside.pop()


def _tell(path: Any, values: int) -> None:
    for listener in listeners:
        listener({"path": str(path), "values": values})


def _watch_sharded(module: Any) -> None:
    """Every rank names the whole checkpoint, or its stage's part, so each counts its share of that."""
    resolve = module._stateful_to_state_dict

    def resolving(state: Any) -> Any:
        resolved, dist = resolve(state), sys.modules["torch"].distributed
        if len(_inside) == 1 and threading.current_thread() is threading.main_thread():
            copies = dist.get_world_size() // max(1, len(pipelines.ranks())) if dist.is_initialized() else 1
            _tell(_inside[0], _values(resolved) // copies)
        return resolved

    def watching(save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def watched(*args: Any, **kwargs: Any) -> Any:
            path = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", "")
            with as_one(path) if threading.current_thread() is threading.main_thread() else contextlib.nullcontext():
                return save(*args, **kwargs)

        return watched

    module._stateful_to_state_dict = resolving
    module.save, module.async_save = watching(module.save), watching(module.async_save)


def _watch(module: Any, name: str) -> None:
    save = getattr(module, name)

    @functools.wraps(save)
    def watched(*args: Any, **kwargs: Any) -> Any:
        thing = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
        if path and not _inside:  # a buffer in memory has no name
            _tell(path, _values(thing))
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
