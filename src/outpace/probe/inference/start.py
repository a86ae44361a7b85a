"""Installs what the plan asks for. Nothing here imports torch."""

from __future__ import annotations

import os
import time
from typing import Any

from .. import imports
from ..settings import options
from . import log, slicing

_CLOCK_RATE = 1 / 7


def install(config: dict[str, Any]) -> None:
    if not os.path.exists(os.path.join(config["temporary"], log.PLAN)):
        return
    plan = log.read_plan(config)
    options.install()
    reading = slicing.install(config, plan)
    clock = time.monotonic

    def watch(torch: Any) -> None:
        from .calls import Watcher

        Watcher(config, plan, reading, clock).install()

    imports.after("torch", watch)
    if plan["perturbation"]:
        for name in ("time", "perf_counter", "monotonic", "process_time"):
            _slow_down(name)


def _slow_down(name: str) -> None:
    """Slow a clock, so that every duration which the job reports differs from the baseline's."""
    read = getattr(time, name)
    origin = read()

    class Clock:  # a function would be bound where a class stores it
        def __call__(self) -> float:
            return float(origin + (read() - origin) * _CLOCK_RATE)

    setattr(time, name, Clock())
