"""Samples where the training thread is, and what the job's other threads do meanwhile."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import Counter, defaultdict
from typing import Any

from . import places

_PAUSE_SECONDS = 0.002


class Stacks:
    def __init__(self, where: places.Places) -> None:
        self._where = where
        self._trainer = threading.get_ident()
        self._seconds: dict[tuple[str, str, bool, str], float] = defaultdict(float)
        self._elsewhere: dict[int, Counter[str]] = defaultdict(Counter)
        self._late_seconds = self._compile_seconds = 0.0
        self._busy_before = _busy_seconds()
        self._stopping = False
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        before = time.perf_counter()
        while not self._stopping:
            time.sleep(_PAUSE_SECONDS)
            now, running = time.perf_counter(), sys._current_frames()
            seconds, before = now - before, now
            frame = running.pop(self._trainer)
            if any(outer.f_code.co_name == "_wait_at_gate" for outer in places.frames(frame)):
                continue
            # Waking up takes the GIL, so this thread is late whenever another one keeps it.
            self._late_seconds += seconds * (seconds > 2 * _PAUSE_SECONDS)
            if any(places.in_torch(outer, "_dynamo/convert_frame") for outer in places.frames(frame)):
                self._compile_seconds += seconds
            elif stack := self._where.of(frame):
                callers = " ".join(place.rpartition(" ")[2] for place in stack[:4])
                self._seconds[stack[0], places.phase(frame), places.in_torch(frame), callers] += seconds
            for thread, other in running.items():
                self._elsewhere[thread][self._where.nearest(other)] += 1

    def report(self) -> dict[str, Any]:
        busy = _busy_seconds()
        self._stopping = True
        self._thread.join()
        threads = [
            {
                "name": thread.name,
                "place": self._elsewhere[thread.ident].most_common(1)[0][0],
                "seconds": min(self._late_seconds, busy[thread.ident] - self._busy_before.get(thread.ident, 0.0)),
            }
            for thread in threading.enumerate()
            if thread.ident in busy and thread.ident in self._elsewhere
        ]
        stays = [
            {"place": place, "phase": phase, "in_torch": in_torch, "callers": callers, "seconds": seconds}
            for (place, phase, in_torch, callers), seconds in self._seconds.items()
        ]
        return {"stays": stays, "threads": threads, "compile_seconds": self._compile_seconds}


def _busy_seconds() -> dict[int, float]:
    """The processor time of each thread that Python started, where the system tells it."""
    found = {}
    for thread in threading.enumerate():
        if thread.ident and type(thread).__name__ != "_DummyThread":
            with contextlib.suppress(AttributeError, OSError):
                found[thread.ident] = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return found
