"""Finds the job's outermost model calls, counts them, and ends the job where the plan says."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import device, faults, imports, patching
from ..settings import options, sources
from . import log, sequences, weights
from .auditing import Auditor
from .slicing import Reading


class _Thread(threading.local):
    is_in_a_call = False


class Watcher:
    """Sees each call of a model or of `generate` that is not inside another.

    A timed run only counts them. An audit also hands them to an `Auditor`.
    """

    def __init__(
        self,
        config: dict[str, Any],
        plan: dict[str, Any],
        reading: Reading,
        clock: Callable[[], float],
    ) -> None:
        self._config = config
        self._guarded = functools.partial(faults.guarded, config)
        self._plan = plan
        self._reading = reading
        self._clock = clock
        self._write = functools.partial(log.write, config)
        self._auditor = Auditor(config, plan, self._write, clock) if plan["audit"] else None
        self._thread = _Thread()
        self._is_a_model: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._device = torch.device("cpu")
        self._first_call_at: float | None = None
        self._calls = 0

    def install(self) -> None:
        self._write(torch=True)
        call_module = torch.nn.Module.__call__
        thread = self._thread
        stops_inside_a_call = self._plan["stops_inside_a_call"]

        def calling(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return call_module(module, *args, **kwargs)
            if thread.is_in_a_call:
                if stops_inside_a_call and self._has_worked_for(2 * self._plan["most_seconds"]):
                    self._stop()
                return call_module(module, *args, **kwargs)
            return self._call(call_module, "forward", module, args, kwargs)

        torch.nn.Module.__call__ = calling
        imports.after("transformers.generation.utils", self._watch_generate)
        register_optimizer_step_pre_hook(lambda *_: self._write(trains=True))
        if self._auditor:
            self._auditor.install(lambda: thread.is_in_a_call, self._guarded)
        atexit.register(self._finish)

    def _watch_generate(self, module: Any) -> None:
        @patching.wrap(module.GenerationMixin, "generate")
        def generating(generate: patching.Original, model: Any, /, *args: Any, **named: Any) -> Any:
            if self._thread.is_in_a_call:
                return generate(model, *args, **named)
            return self._call(generate, "generate", model, args, named)

    def _call(
        self,
        run: patching.Original,
        method: str,
        model: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if type(model).__hash__ is None:
            return run(model, *args, **kwargs)
        if model not in self._is_a_model:
            self._is_a_model[model] = weights.has_weights(model)
        if not self._is_a_model[model]:
            return run(model, *args, **kwargs)
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return run(model, *args, **kwargs)
        if self._reading.cutter:
            self._reading.cutter.stop_if_done()
        if self._first_call_at is None:
            self._guarded(self._begin)(model)
        if self._is_time_to_stop():
            self._stop()
        call = self._auditor and self._guarded(self._auditor.before)(model, method, args, kwargs)
        self._thread.is_in_a_call = True
        try:
            returned = run(model, *args, **kwargs)
        finally:
            self._thread.is_in_a_call = False
        self._calls += 1
        if self._auditor:
            self._guarded(self._auditor.after)(call, returned)
        else:
            self._write(calls=1)
        return returned

    def _begin(self, model: Any) -> None:
        self._first_call_at = self._clock()
        found = [device.computing(weight) for weight in model.parameters()]
        self._device = next((each for each in found if each.type != "cpu"), self._device)
        sys.stdout.flush()
        start = {
            "clock": self._first_call_at,
            "printed_bytes": os.fstat(1).st_size,
            "python": sys.executable,
            "machine": device.describe(self._device),
            **sources.describe(self._config["project"], self._config["copy"]),
        }
        if self._plan["describe"]:
            start["options"] = options.describe()
        self._write(start=start)

    def _has_worked_for(self, seconds: float) -> bool:
        return self._first_call_at is not None and self._clock() - self._first_call_at > seconds

    def _is_time_to_stop(self) -> bool:
        plan = self._plan
        if plan["describe"] or self._calls == plan["most_calls"]:
            return True
        if plan["most_seconds"] and self._calls:
            is_late = self._has_worked_for(plan["most_seconds"])
            return bool(is_late or (self._auditor and self._auditor.is_full))
        return bool(self._auditor and self._auditor.has_seen_enough)

    def _stop(self) -> None:
        self._finish(is_cut=True)
        with open(os.path.join(self._config["temporary"], log.STOPPED), "w"):
            os._exit(0)

    def _finish(self, is_cut: bool = False) -> None:
        if self._first_call_at is None:
            return
        device.synchronize(self._device)
        end = {
            "peak_bytes": device.peak_bytes(self._device),
            "opened": sorted(self._reading.opened),
            "loader_length": self._reading.loader_length,
            "longest_sequence": sequences.longest(self._config) if is_cut else 0,
        }
        if self._auditor:
            end.update(self._auditor.finish(is_cut))
        self._write(end=end)
