"""A profiling run. Between two gates, one instrument watches, so that none measures another's cost."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch

from . import device
from .dataflow import Dataflow
from .microbenchmark import Microbenchmark
from .module_trace import ModuleTrace
from .operators import Operators
from .places import Places
from .sites import Sites, compiled_graphs
from .stacks import Stacks


class Profiler:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._where = config, Places(config)
        self._sites = Sites(self._where)
        self._uncompiled = contextlib.ExitStack()
        self._instrument: Any = ModuleTrace(self._where) if config["trace_modules"] else None

    def obey(self, order: dict[str, Any], place: Any) -> dict[str, Any]:
        """Reports what the instrument in use has seen, and starts the next one if the order names it."""
        self._uncompiled.close()
        answer = self._instrument.report() if self._instrument else {}
        if isinstance(self._instrument, Dataflow):
            answer["models"] = self._sites.models(self._instrument.targets)
        self._instrument = None
        if order["order"] == "sites":
            sizes = {name: sum(map(_bytes, tensors)) for name, tensors in self._sites.resident().items()}
            return {**self._sites.report(), "resident_bytes": sizes}
        if order["order"] in ("dataflow", "microbenchmark"):
            self._run_uncompiled()
        if order["order"] == "stacks":
            self._instrument = Stacks(self._where)
        elif order["order"] == "operators":
            grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
            trace = None if grouped and torch.distributed.get_rank() else order["trace"]
            trace = trace and os.path.join(self._config["temporary"], trace)
            self._instrument = Operators(self._where, place.type == "cpu", not compiled_graphs(), trace)
        elif order["order"] == "dataflow":
            resident = [tensor for tensors in self._sites.resident().values() for tensor in tensors]
            self._instrument = Dataflow(self._where, place, resident)
        elif order["order"] == "modules":
            self._instrument = ModuleTrace(self._where)
        elif order["order"] == "microbenchmark":
            self._instrument = Microbenchmark(order["module"], place)
        return answer

    def _run_uncompiled(self) -> None:
        """Turn compilation off until the next order: compiled code hides its modules and operators.

        Under `fullgraph=True`, torch raises an error where an instrument makes it skip a function.
        """
        if compiled_graphs() and hasattr(torch.compiler, "set_stance"):  # torch 2.6+
            self._uncompiled.enter_context(torch.compiler.set_stance("force_eager"))


def _bytes(tensor: Any) -> int:
    return int(device.local(tensor).numel() * tensor.element_size())
