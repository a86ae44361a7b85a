"""The job's device, through the calls that torch gives every back end."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import resource
import sys
from time import perf_counter
from typing import Any

import torch

_gpus: set[Any] = set()


def _module(device: Any) -> Any:
    return getattr(torch, device.type, None)


def computing(tensor: Any) -> Any:
    """Where a parameter is used: offloaded weights wait on the CPU, and a model on one GPU may go on to others."""
    if tensor.device.type == "cuda":
        _gpus.add(tensor.device)
    elif tensor.device.type == "cpu" and torch.cuda.is_initialized() and torch.cuda.max_memory_allocated():
        return torch.device("cuda", torch.cuda.current_device())
    return tensor.device


def with_the_others(device: Any) -> list[Any]:
    return [device, *(_gpus - {device})] if device.type == "cuda" else [device]


def synchronize(device: Any) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu" and hasattr(_module(device), "synchronize"):
        for each in with_the_others(device):
            _module(device).synchronize(each)


def wait_for_stream(device: Any) -> None:
    """Wait for computation but not for collectives, which run on streams of their own."""
    if device.type != "cpu" and hasattr(_module(device), "current_stream"):
        _module(device).current_stream(device).synchronize()


class Timer:
    """By the device's own clock where it has events, which a job that replaces the host's clocks cannot touch."""

    def __init__(self, device: Any) -> None:
        self._device, self._started, self._event = device, perf_counter(), self._record(device)

    @staticmethod
    def _record(device: Any) -> Any:
        if device.type == "cpu" or not all(hasattr(_module(device), name) for name in ("Event", "current_stream")):
            return None
        try:
            event = _module(device).Event(enable_timing=True)
            event.record(_module(device).current_stream(device))
        except (RuntimeError, NotImplementedError):  # some back ends cannot time their events
            return None
        return event

    def seconds(self) -> float:
        """Once the device has been synchronised, so that the other streams' work is in it."""
        end = self._event and self._record(self._device)
        if not end:
            return perf_counter() - self._started
        end.synchronize()
        return float(self._event.elapsed_time(end)) / 1000


_peaks: dict[str, int] = {}


def remember_peaks() -> None:
    """Training frameworks reset the peaks each time that they log them."""
    for module in filter(None, (getattr(torch, kind, None) for kind in ("cuda", "xpu"))):
        if hasattr(module, "reset_peak_memory_stats"):
            wrapper = functools.partial(_reset_peaks, module, module.reset_peak_memory_stats)
            for owner in (module, getattr(module, "memory", module)):
                owner.reset_peak_memory_stats = wrapper


def _reset_peaks(module: Any, reset: Any, *args: Any, **kwargs: Any) -> None:
    for name in ("max_memory_allocated", "max_memory_reserved"):
        _peaks[name] = max(_peaks.get(name, 0), getattr(module, name)(*args, **kwargs))
    reset(*args, **kwargs)


def peak_of(name: str, device: Any) -> int:
    read = getattr(_module(device), name, None)
    return max(*(int(read(each)) for each in with_the_others(device)), _peaks.get(name, 0)) if read else 0


def peak_bytes(device: Any) -> int:
    if device.type == "mps":
        return int(torch.mps.driver_allocated_memory())
    if hasattr(_module(device), "max_memory_allocated"):
        return peak_of("max_memory_allocated", device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def autocasts(kind: str) -> bool:
    try:
        return bool(torch.is_autocast_enabled(kind))
    except TypeError:  # before torch 2.4
        return bool(torch.is_autocast_cpu_enabled() if kind == "cpu" else torch.is_autocast_enabled())


def random_state(device: Any) -> str:
    states = [torch.get_rng_state()]
    if device.type != "cpu" and hasattr(_module(device), "get_rng_state"):
        states.append(_module(device).get_rng_state(device))
    return hashlib.blake2b(b"".join(bytes(state.tolist()) for state in states), digest_size=6).hexdigest()


def local(tensor: Any) -> Any:
    """The plain tensor that this rank holds."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def whole(tensor: Any) -> Any:
    """The logical tensor, however it is sharded. Every rank of its mesh must ask, in the same order."""
    return local(tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor)


def describe(device: Any) -> dict[str, Any]:
    name = getattr(_module(device), "get_device_name", None)
    properties = getattr(_module(device), "get_device_properties", None)
    uuid = getattr(properties(device), "uuid", None) if properties and device.type == "cuda" else None
    libraries = ("torch", "transformers", "trl", "accelerate", "peft", "deepspeed", "lightning", "numpy")
    versions = {key: str(getattr(sys.modules[key], "__version__", "?")) for key in libraries if key in sys.modules}
    return {
        "device": device.type,
        "device_name": name(device) if name else _processor_name(),
        "threads": torch.get_num_threads(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        "versions": {"python": platform.python_version(), **versions},
        "memory_bytes": getattr(properties(device), "total_memory", None) if properties else None,
        "uuid": f"GPU-{uuid}" if uuid else None,
    }


def _processor_name() -> str:
    if os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.machine()
