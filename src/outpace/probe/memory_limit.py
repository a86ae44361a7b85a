"""Makes a CPU job's allocations fail once it is well over the memory cap, as a full GPU would."""

from __future__ import annotations

import contextlib
import os
import resource

_SLACK = 1.1
_BYTES_A_CORE = 32 << 20


def install(cap_bytes: int) -> None:
    """The limit counts reserved pages and the cap only used ones, so it is loose. The measured peak decides."""
    with contextlib.suppress(OSError, KeyError, ValueError):  # only Linux has these
        with open("/proc/self/status") as lines:
            kib = {name: int(rest.split()[0]) for name, _, rest in (n.partition(":") for n in lines) if "kB" in rest}
        unused = 1024 * max(0, kib["VmData"] - kib["RssAnon"])
        limit = int(_SLACK * cap_bytes) + unused + _BYTES_A_CORE * (os.cpu_count() or 1)  # thread stacks, to come
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
