"""The job's device, through the calls that torch gives every back end."""

from __future__ import annotations

import hashlib
import os
import platform
import resource
import sys
from typing import Any

import torch


def _module(device: Any) -> Any:
    return getattr(torch, device.type, None)


def synchronize(device: Any) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu" and hasattr(_module(device), "synchronize"):
        _module(device).synchronize(device)


def wait_for_stream(device: Any) -> None:
    """Wait for computation but not for collectives, which run on streams of their own."""
    if device.type != "cpu" and hasattr(_module(device), "current_stream"):
        _module(device).current_stream(device).synchronize()


def peak_bytes(device: Any) -> int:
    if device.type == "mps":
        return int(torch.mps.driver_allocated_memory())
    if hasattr(_module(device), "max_memory_allocated"):
        return int(_module(device).max_memory_allocated(device))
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
    libraries = ("torch", "transformers", "trl", "accelerate", "peft", "deepspeed", "lightning", "numpy")
    versions = {key: str(vars(sys.modules[key]).get("__version__")) for key in libraries if key in sys.modules}
    return {
        "device": device.type,
        "device_name": name(device) if name else _processor_name(),
        "threads": torch.get_num_threads(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        "versions": {"python": platform.python_version(), **versions},
        "memory_bytes": getattr(properties(device), "total_memory", None) if properties else None,
    }


def _processor_name() -> str:
    if os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.machine()
