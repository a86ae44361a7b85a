"""Turns the running stack into locations in the job's code, written as `file:line function`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PROBE = os.path.dirname(__file__) + os.sep
_PYTHON = os.path.dirname(os.__file__) + os.sep
_PREFIXES = [os.path.abspath(prefix) + os.sep for prefix in (sys.prefix, sys.base_prefix)]
_PACKAGES = "-packages" + os.sep
# The outermost of these on a stack gives its phase, except that communication wins from anywhere.
_PHASES = (
    ("utils/data/", "data"),
    ("autograd/__init__.py", "backward"),
    ("optim/", "optimizer"),
    ("nn/utils/clip_grad", "optimizer"),
    ("nn/modules/module.py", "forward"),
)


_closures: set[CodeType] = set()
_hooks: set[CodeType] = set()
_waits: set[CodeType] = set()


def mark_closure(function: Function) -> Function:
    """Mark the probe's wrapper of a closure, which runs both passes inside the optimizer's step."""
    _closures.add(function.__code__)
    return function


def mark_hook(function: Function) -> Function:
    """Mark a function whose operators are the probe's own, and not the job's."""
    _hooks.add(function.__code__)
    return function


def mark_wait(function: Function) -> Function:
    """Mark a function in which the job waits for the harness."""
    _waits.add(function.__code__)
    return function


def in_a_hook(frame: FrameType | None) -> bool:
    return any(outer.f_code in _hooks for outer in frames(frame))


def is_waiting(frame: FrameType | None) -> bool:
    return any(outer.f_code in _waits for outer in frames(frame))


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_torch(frame: FrameType, part: str = "") -> bool:
    return frame.f_code.co_filename.startswith(_TORCH + part)


def in_probe(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PROBE)


def in_a_library(path: str) -> bool:
    return _PACKAGES in path


def importing_a_library(frame: FrameType) -> bool:
    module = next((outer for outer in frames(frame) if outer.f_code.co_name == "<module>"), None)
    return bool(
        module
        and _PACKAGES in module.f_code.co_filename
        and module.f_globals.get("__name__") != "__main__"
    )


def phase(frame: FrameType | None) -> str:
    """Return the phase of an update that this stack is in, such as `forward` or `data`."""
    found = "between"
    for outer in frames(frame):
        if in_torch(outer, "distributed/distributed_c10d"):
            return "communication"
        if outer.f_code in _closures:
            break
        name = next((name for part, name in _PHASES if in_torch(outer, part)), None)
        found = name or found
    return found


def recomputing(frame: FrameType | None) -> bool:
    """Return whether a backward pass is running forward code again, as checkpointing does.

    Gradient mode alone does not show it: `create_graph=True` turns that on too.
    """
    if torch._C._current_graph_task_id() == -1 or not torch.is_grad_enabled():
        return False
    for outer in frames(frame):
        if in_torch(outer, "autograd/__init__.py"):
            break
        if in_torch(outer, "nn/modules/module.py") or in_torch(outer, "utils/checkpoint.py"):
            return True
    return False


class Locations:
    """Writes frames as locations, with paths relative to the project or to site-packages."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._roots = [root + os.sep for root in (config["copy"], config["project"]) if root]
        self._names: dict[str, str | None] = {}

    def of(self, frame: FrameType | None) -> list[str]:
        """Return the stack's locations, innermost first, without torch's and Python's frames."""
        return [location for location in map(self.at, frames(frame)) if location]

    def nearest(self, frame: FrameType | None) -> str:
        return next(filter(None, map(self.at, frames(frame))), "")

    def nearest_own(self, frame: FrameType | None) -> str:
        """Return the innermost location that is in no installed library."""
        own = (outer for outer in frames(frame) if _PACKAGES not in outer.f_code.co_filename)
        return next(filter(None, map(self.at, own)), "")

    def at(self, frame: FrameType) -> str | None:
        return self.written(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    def written(self, path: str, line: int, function: str) -> str | None:
        """Return `file:line function`, or None for code of torch, the probe or Python itself."""
        if path not in self._names:
            self._names[path] = self._name(path)
        return self._names[path] and f"{self._names[path]}:{line} {function}"

    def _name(self, path: str) -> str | None:
        path = path if path.startswith("<") else os.path.abspath(path)
        if path.startswith((_TORCH, _PROBE, "<")):
            return None
        if _PACKAGES in path:
            return path.rpartition(_PACKAGES)[2]
        root = next((root for root in self._roots if path.startswith(root)), None)
        # An environment inside the project holds console scripts and, with conda or pixi,
        # Python itself.
        if root and any(
            prefix.startswith(root) and prefix != root and path.startswith(prefix)
            for prefix in _PREFIXES
        ):
            return None
        if root:
            return path[len(root) :]
        return None if path.startswith(_PYTHON) else path
