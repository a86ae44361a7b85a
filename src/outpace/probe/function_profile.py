"""One call of a function under the glass: its lines' time, its operations and formats, and the machine's peaks."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from time import perf_counter
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from . import device, flops, service
from .formats import cuda_flags
from .model import dtype_name

_COPIED_BYTES = 1 << 27


class _Census(flops.Counter):
    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = super().__torch_dispatch__(func, types, args, kwargs)
        tensors = [leaf for leaf in tree_flatten(output)[0] if torch.is_tensor(leaf)]
        self.dtypes |= {dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
        return output


def count(caller: Any, given: Any, gradients: bool) -> dict[str, Any]:
    with _Census() as census:
        results = caller.work(given, gradients)
    tensors = [leaf for leaf in (*tree_flatten(given)[0], *results) if torch.is_tensor(leaf)]
    tf32 = caller.place.type == "cuda" and "tf32 matmul" in cuda_flags()
    stored = {dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
    moved = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return {"dtypes": sorted(census.dtypes | stored) + ["tf32"] * tf32, "flops": census.total, "bytes": moved}


def look(caller: Any, size: int, seed: int, gradients: bool) -> dict[str, Any]:
    lines = _line_seconds(caller, caller.make(seed, size), gradients)
    found = count(caller, caller.make(seed + 1, size), gradients)
    dtype = next((getattr(torch, name) for name in found["dtypes"] if name != "tf32"), torch.float32)
    peak = flops.matmul_peak(caller.place, dtype) if found["flops"] else None
    return {**found, "lines": lines, "peak_flops": peak, "peak_bytes_per_second": _bandwidth(caller.place)}


def _line_seconds(caller: Any, given: Any, gradients: bool) -> dict[str, float]:
    root = (service.config()["copy"] or service.config()["project"]) + os.sep
    seconds: dict[str, float] = defaultdict(float)
    last = ["", perf_counter()]

    def trace(frame: Any, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        if not file.startswith(root) or "-packages" in file:
            return None
        device.synchronize(caller.place)
        seconds[str(last[0])] += perf_counter() - float(last[1])  # type: ignore[arg-type]
        here = f"{file[len(root) :]}:{frame.f_lineno} {frame.f_code.co_name}"
        last[:] = here if event == "line" else "", perf_counter()
        return trace

    sys.settrace(trace)
    try:
        caller.work(given, gradients)
    finally:
        sys.settrace(None)
    return {place: value for place, value in seconds.items() if place}


def _bandwidth(place: Any) -> float:
    """Bytes read and written in a second, by the best of several large copies."""
    source = torch.ones(_COPIED_BYTES // 4, dtype=torch.float32, device=place)
    target, times = torch.empty_like(source), []
    for _ in range(5):
        started = perf_counter()
        target.copy_(source)
        device.synchronize(place)
        times.append(perf_counter() - started)
    return 2 * _COPIED_BYTES / min(times)
