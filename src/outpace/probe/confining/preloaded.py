"""Works with the harness's preloaded library, which diverts writes for the whole process."""

from __future__ import annotations

import _imp
import copy
import functools
import os
from collections.abc import Callable
from typing import Any

from .. import imports
from . import divert

_PATH_BYTES = 8192


def install(scratch: str) -> bool:
    """Divert what bypasses the preloaded library: safetensors' saves, and loading native code.

    Return whether the library is loaded. If it is not, nothing is installed.
    """
    try:
        import ctypes

        ask = ctypes.CDLL(None).outpace_path
    except (ImportError, OSError, AttributeError):
        return False

    def located(flags: int, path: Any) -> Any:
        found = ctypes.create_string_buffer(_PATH_BYTES)
        ask(os.fsencode(path), flags, found)
        return os.fsdecode(found.value)

    def to_load(path: Any) -> Any:
        found = located(os.O_RDONLY, path) if path and os.sep in os.fsdecode(path) else ""
        # Outside scratch, keep the path's symlinks: a library finds its neighbours by that path.
        return found if found.startswith(scratch) else path

    def create_dynamic(create: Callable[..., Any], spec: Any, *args: Any) -> Any:
        moved = copy.copy(spec)
        moved.origin = to_load(spec.origin)
        return create(moved, *args)

    to_write = functools.partial(located, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    imports.after(
        "safetensors",
        lambda module: divert.wrap_saver(to_write, module, "serialize_file", "filename"),
    )
    _imp.create_dynamic = functools.partial(create_dynamic, _imp.create_dynamic)
    load = vars(ctypes)["_dlopen"]
    vars(ctypes)["_dlopen"] = lambda name, *args: load(to_load(name), *args)
    return True
