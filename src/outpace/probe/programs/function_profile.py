"""Profiles a call of a function: its lines' times, FLOPs and formats, and the device's peaks."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from time import perf_counter
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from .. import device
from ..auditing import flops
from ..auditing.formats import cuda_flags
from ..models.model import dtype_name
from . import service

_COPIED_BYTES = 1 << 27


class _DtypeCounter(flops.Counter):
    """Counts FLOPs, and collects the floating-point dtypes of the operators' outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = super().__torch_dispatch__(func, types, args, kwargs)
        tensors = [leaf for leaf in tree_flatten(output)[0] if torch.is_tensor(leaf)]
        self.dtypes |= {
            dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()
        }
        return output


def count(caller: Any, given: Any, gradients: bool) -> dict[str, Any]:
    """Return one call's dtypes and FLOPs, and the bytes of its inputs and results."""
    with _DtypeCounter() as counter:
        results = caller.work(given, gradients)
    tensors = [leaf for leaf in (*tree_flatten(given)[0], *results) if torch.is_tensor(leaf)]
    tf32 = caller.device.type == "cuda" and "tf32 matmul" in cuda_flags()
    stored = {dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
    moved = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    dtypes = sorted(counter.dtypes | stored)
    if tf32:
        dtypes.append("tf32")
    return {
        "dtypes": dtypes,
        "flops": counter.total,
        "bytes": moved,
    }


def look(caller: Any, size: int, seed: int, gradients: bool) -> dict[str, Any]:
    """Return what `count` does, with each line's time and the device's peak rates."""
    lines = _line_seconds(caller, caller.make(seed, size), gradients)
    found = count(caller, caller.make(seed + 1, size), gradients)
    dtype = next(
        (getattr(torch, name) for name in found["dtypes"] if name != "tf32"), torch.float32
    )
    peak = flops.matmul_peak(caller.device, dtype) if found["flops"] else None
    return {
        **found,
        "lines": lines,
        "peak_flops": peak,
        "peak_bytes_per_second": _bandwidth(caller.device),
    }


def _line_seconds(caller: Any, given: Any, gradients: bool) -> dict[str, float]:
    root = (service.config()["copy"] or service.config()["project"]) + os.sep
    seconds: dict[str, float] = defaultdict(float)
    last_location = ""
    since = perf_counter()

    def trace(frame: Any, event: str, argument: Any) -> Any:
        nonlocal last_location, since
        file = frame.f_code.co_filename
        if not file.startswith(root) or "-packages" in file:
            return None
        device.synchronize(caller.device)
        seconds[last_location] += perf_counter() - since
        here = f"{file[len(root) :]}:{frame.f_lineno} {frame.f_code.co_name}"
        last_location = here if event == "line" else ""
        since = perf_counter()
        return trace

    sys.settrace(trace)
    try:
        caller.work(given, gradients)
    finally:
        sys.settrace(None)
    return {location: value for location, value in seconds.items() if location}


def _bandwidth(torch_device: Any) -> float:
    """Return the bytes read and written per second in the fastest of several large copies."""
    source = torch.ones(_COPIED_BYTES // 4, dtype=torch.float32, device=torch_device)
    target = torch.empty_like(source)
    times = []
    for _ in range(5):
        started = perf_counter()
        target.copy_(source)
        device.synchronize(torch_device)
        times.append(perf_counter() - started)
    return 2 * _COPIED_BYTES / min(times)
