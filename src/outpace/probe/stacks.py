"""Samples where the training thread is, and what the job's other threads do meanwhile."""

from __future__ import annotations

import contextlib
import re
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
        self._seconds: dict[tuple[str, str, bool, str, str], float] = defaultdict(float)
        self._elsewhere: dict[str, Counter[str]] = defaultdict(Counter)
        self._busy: dict[str, float] = defaultdict(float)
        self._late_seconds = self._compile_seconds = 0.0
        self._clocks = {thread: _busy_seconds(thread) for thread in threading.enumerate()}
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
                own = self._where.nearest_own(frame)
                self._seconds[stack[0], places.phase(frame), places.in_torch(frame), callers, own] += seconds
            self._see_other_threads(running)

    def _see_other_threads(self, running: dict[int, Any]) -> None:
        """Those with one name but for its number are one: a timer starts a new thread each time."""
        for thread in threading.enumerate():
            if thread.ident in running and thread is not self._thread and type(thread).__name__ != "_DummyThread":
                name, clock = re.sub(r"\d+", "N", thread.name), _busy_seconds(thread)
                seconds, self._clocks[thread] = max(0.0, clock - self._clocks.get(thread, 0.0)), clock
                self._busy[name] += seconds
                self._elsewhere[name][self._where.nearest(running[thread.ident])] += round(seconds * 1e6)

    def report(self) -> dict[str, Any]:
        self._stopping = True
        self._thread.join()
        threads = [
            {"name": name, "place": _busiest(self._elsewhere[name]), "seconds": min(self._late_seconds, seconds)}
            for name, seconds in self._busy.items()
        ]
        stays = [
            {"place": place, "phase": phase, "in_torch": in_torch, "callers": callers, "own": own, "seconds": seconds}
            for (place, phase, in_torch, callers, own), seconds in self._seconds.items()
        ]
        return {"stays": stays, "threads": threads, "compile_seconds": self._compile_seconds}


def _busiest(found: Counter[str]) -> str:
    return next((place for place, _ in found.most_common() if place), "")


def _busy_seconds(thread: threading.Thread) -> float:
    """Its processor time, by Linux's clock for a thread's id. `pthread_getcpuclockid` crashes on one that has ended."""
    if sys.platform == "linux" and thread.native_id:
        with contextlib.suppress(OSError):
            return time.clock_gettime(~thread.native_id << 3 | 6)
    return 0.0
