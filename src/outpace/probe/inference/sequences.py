"""Finds the list, array or table that a job works through, and cuts it short."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .picking import pick

_SEQUENCES = ("list", "tuple", "ndarray", "Tensor", "DataFrame", "Series", "Dataset")


def _length(value: Any) -> int:
    if type(value).__name__ in _SEQUENCES:
        with contextlib.suppress(TypeError):  # a scalar, or a stream
            return len(value)
    return 0


def _own_code(config: dict[str, Any]) -> Callable[[FrameType], bool]:
    roots = tuple(filter(None, (config["project"], config["copy"])))

    def is_own(frame: FrameType) -> bool:
        path = frame.f_code.co_filename
        return "-packages" not in path and (path.startswith(roots) or path[:1] not in "/<")

    return is_own


def longest(config: dict[str, Any]) -> int:
    """Return the length of the longest sequence that a running function of the job's names."""
    is_own = _own_code(config)
    lengths = [0]
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_own(frame):
            lengths += map(_length, list(frame.f_locals.values()))
        frame = frame.f_back
    return max(lengths)


class Cutter:
    """Cuts each sequence that is as long as the slice's whole input, as soon as the job names it.

    All of them keep the same items, so texts and their labels stay together.
    """

    def __init__(self, config: dict[str, Any], part: dict[str, Any]) -> None:
        self._is_own = _own_code(config)
        self._part = part
        self._kept: list[int] = []

    def install(self) -> None:
        sys.settrace(self._on_call)
        os.register_at_fork(after_in_child=self.stop_if_done)

    def stop_if_done(self) -> None:
        """Stop tracing, which would slow the job, unless the input is still to come."""
        if self._kept and sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if self._is_own(frame) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        variables = frame.f_locals
        length = self._part["all_records"]
        for name in [name for name, value in variables.items() if _length(value) == length]:
            value = variables[name]
            kept = self._kept = self._kept or self._picked(value)
            if _length(value) != length:  # a list with two names
                continue
            if isinstance(value, list):
                value[:] = [value[index] for index in kept]
            elif isinstance(value, tuple):
                variables[name] = tuple(value[index] for index in kept)
            elif hasattr(value, "iloc"):
                variables[name] = value.iloc[kept].copy()
            elif type(value).__name__ == "Dataset":
                variables[name] = value.select(kept)
            else:
                variables[name] = value[kept]
        return self._on_line

    def _picked(self, items: Any) -> list[int]:
        """Pick among texts by their lengths. Anything else may be a stream, so it is cut short."""
        part = self._part
        if isinstance(items, (list, tuple)) and all(isinstance(item, str) for item in items):
            return pick([list(map(len, items))], part["records"], part["how"], part["block"])
        return list(range(part["records"]))
