"""Describes what a saved file holds: its keys, and its tensors' shapes and values."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import channel
from ..models.model import dtype_name
from . import sketch

_DEEPEST = 8


def describe(saved: Any) -> dict[str, Any]:
    if isinstance(saved, torch.nn.Module):
        saved = saved.state_dict()
    with torch.no_grad():
        tensors = {key: _tensor(tensor) for key, tensor in _tensors(saved, ())}
    keys = [str(key) for key in saved] if isinstance(saved, Mapping) else []
    return {"tensors": tensors, "keys": keys}


def _tensors(thing: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yield each tensor with its keys, joined by slashes."""
    numpy = sys.modules.get("numpy")
    if isinstance(thing, torch.nn.Module):
        thing = thing.state_dict()
    if numpy and isinstance(thing, numpy.ndarray) and thing.dtype in ("f2", "f4", "f8"):
        thing = torch.from_numpy(numpy.array(thing))
    if torch.is_tensor(thing):
        if not thing.is_nested:
            yield "/".join(path), thing
    elif len(path) < _DEEPEST and isinstance(thing, (Mapping, list, tuple)):
        for key, part in thing.items() if isinstance(thing, Mapping) else enumerate(thing):
            yield from _tensors(part, (*path, str(key)))


def _tensor(tensor: Any) -> dict[str, Any]:
    """Describe a tensor. Integers, such as a random state, and shards get no values."""
    is_whole = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    has_values = is_whole and tensor.is_floating_point() and tensor.layout == torch.strided
    return {
        "shape": list(tensor.shape),
        "dtype": dtype_name(tensor.dtype),
        "values": channel.pack(sketch.fingerprint(tensor)) if has_values else None,
    }
