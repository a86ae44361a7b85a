"""A stopwatch that gives every moment of an audited update to one phase."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter

import torch

from .. import device


class Stopwatch:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.current = "between"
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = perf_counter()

    def switch(self, phase: str, wait: bool = True) -> str:
        """Start `phase`, and return the one that ended."""
        if wait:
            device.synchronize(self.device)
        now = perf_counter()
        self._seconds[self.current] += now - self._since
        ended = self.current
        self.current = phase
        self._since = now
        return ended

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before = self.switch(phase)
        try:
            yield
        finally:
            self.switch(before)

    def take(self) -> dict[str, float]:
        """Return the seconds of each phase since the last call, without the probe's own."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        return {phase: value for phase, value in seconds.items() if phase != "probe"}
