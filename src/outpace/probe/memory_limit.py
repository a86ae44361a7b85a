"""Makes a job's allocations fail once it is over the memory cap, as a smaller GPU's would."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from typing import Any

_SLACK = 1.1
_BYTES_A_CORE = 32 << 20


def on_device(device: Any, cap_bytes: int | None) -> None:
    """The allocator counts what it has reserved, and frees its cache before it gives up."""
    module: Any = getattr(sys.modules["torch"], device.type, None)
    if cap_bytes and hasattr(module, "set_per_process_memory_fraction") and hasattr(module, "get_device_properties"):
        total = module.get_device_properties(device).total_memory
        module.set_per_process_memory_fraction(min(1.0, cap_bytes / total), device)


def install(cap_bytes: int) -> None:
    """On the CPU. It counts reserved pages and the cap only used ones, so it is loose: the measured peak decides."""
    with contextlib.suppress(OSError, KeyError, ValueError):  # only Linux has these
        with open("/proc/self/status") as lines:
            kib = {name: int(rest.split()[0]) for name, _, rest in (n.partition(":") for n in lines) if "kB" in rest}
        unused = 1024 * max(0, kib["VmData"] - kib["RssAnon"])
        limit = int(_SLACK * cap_bytes) + unused + _BYTES_A_CORE * (os.cpu_count() or 1)  # thread stacks, to come
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
