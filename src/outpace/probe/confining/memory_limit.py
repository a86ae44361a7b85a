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
    """Cap the memory that torch's allocator may use on a device.

    The allocator counts what it has reserved, and frees its cache before it gives up.
    """
    module: Any = getattr(sys.modules["torch"], device.type, None)
    if (
        cap_bytes
        and hasattr(module, "set_per_process_memory_fraction")
        and hasattr(module, "get_device_properties")
    ):
        total = module.get_device_properties(device).total_memory
        module.set_per_process_memory_fraction(min(1.0, cap_bytes / total), device)


def install(cap_bytes: int) -> None:
    """Cap the process's memory on the CPU.

    The system's limit counts reserved pages and the cap only used ones, so the limit is loose: the
    measured peak decides.
    """
    with contextlib.suppress(OSError, KeyError, ValueError):  # only Linux has these
        with open("/proc/self/status") as lines:
            kib = {
                name: int(rest.split()[0])
                for name, _, rest in (n.partition(":") for n in lines)
                if "kB" in rest
            }
        unused = 1024 * max(0, kib["VmData"] - kib["RssAnon"])
        stack_bytes = _BYTES_A_CORE * (os.cpu_count() or 1)  # for threads that have yet to start
        limit = int(_SLACK * cap_bytes) + unused + stack_bytes
        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
