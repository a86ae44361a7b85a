"""Times each operator with torch's profiler, and attributes it to a line and a module."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.overrides import TorchFunctionMode

from ..locations import Locations
from .nesting import Nesting

_MARK = "@ "
_BETWEEN = " | "
_USER_SCOPE = torch._C._profiler.RecordScope.USER_SCOPE.value
_NODE = "autograd::engine::evaluate_function"


class _Labels(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, where: Locations) -> None:
        super().__init__()
        self._where = where
        self.classes: dict[str, str] = {}
        self.nesting = Nesting(
            lambda name, module, _: self.classes.update({name: type(module).__name__})
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "size", "dim") or name.startswith("_record_function"):
            return func(*args, **(kwargs or {}))
        location = self._where.nearest(sys._getframe())
        with record_function(f"{_MARK}{location}{_BETWEEN}{self.nesting.current}"):
            return func(*args, **(kwargs or {}))


class Operators:
    """Profiles operators and, if `labelled`, labels each with its location and module.

    A compiled model gets no labels, since they would make it compile again.
    """

    def __init__(self, where: Locations, on_cpu: bool, labelled: bool, trace: str | None) -> None:
        self._on_cpu = on_cpu
        self._trace = trace
        kinds = (
            [torch.profiler.ProfilerActivity.CPU]
            if on_cpu
            else torch.profiler.supported_activities()
        )
        self._profiler = torch.profiler.profile(activities=kinds)
        self._profiler.start()
        self._labels = _Labels(where).__enter__() if labelled else None

    def report(self) -> dict[str, Any]:
        if self._labels:
            self._labels.__exit__(None, None, None)
            self._labels.nesting.close()
        self._profiler.stop()
        if self._trace:
            # If this fails, the harness reports that the trace is missing.
            with contextlib.suppress(OSError, RuntimeError):
                self._profiler.export_chrome_trace(self._trace)
        events = [event for event in self._profiler.events() if event.device_type.name == "CPU"]
        # A backward node has the sequence number of the forward operator that made it.
        makers = {
            e.sequence_nr: label
            for e in events
            if e.sequence_nr >= 0 and (label := _label(e, {})[0])
        }
        totals: dict[tuple[str, str, bool], float] = defaultdict(float)
        for event in events:
            if _is_work(event):
                label, backward = _label(event, makers)
                microseconds = event.self_cpu_time_total if self._on_cpu else _device_time(event)
                totals[event.name, label, backward] += microseconds / 1e6
        rows = []
        for (name, label, backward), seconds in totals.items():
            location, _, module = label.partition(_BETWEEN)
            module_class = self._labels.classes.get(module, "") if self._labels else ""
            measured = {"module_class": module_class, "backward": backward, "seconds": seconds}
            rows.append(
                {
                    "name": name.replace("aten::", ""),
                    "location": location,
                    "module": module,
                    **measured,
                }
            )
        return {"operators": rows}


def _is_work(event: Any) -> bool:
    names = (
        _MARK,
        _NODE,
        "Optimizer.",
        "enumerate(DataLoader)",
        "DistributedDataParallel",
        "gloo:",
        "nccl:",
    )
    # The time of the job's own `record_function` span is Python's, so it is not work. The time of
    # a span from the compiler is that of its kernels.
    span = event.scope == _USER_SCOPE and "Compiled" not in event.name
    return not event.name.startswith(names) and not event.is_async and not span


def _device_time(event: Any) -> float:
    return float(sum(kernel.duration for kernel in event.kernels))


def _label(event: Any, makers: dict[int, str]) -> tuple[str, bool]:
    backward = False
    while event is not None:
        if event.name.startswith(_NODE):
            backward = True
            if event.sequence_nr in makers or not makers:
                return makers.get(event.sequence_nr, ""), True
        elif event.name.startswith(_MARK):
            return event.name[len(_MARK) :], backward
        event = event.cpu_parent
    return "", backward
