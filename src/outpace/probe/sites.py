"""Where the job sets itself up: the lines that make its optimizer and loaders, and what it calls its model there."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import places
from .compile_targets import CompileTargets


class Sites:
    def __init__(self, where: places.Places) -> None:
        self._where = where
        self._optimizers: list[tuple[Any, str]] = []
        self._loaders: dict[int, tuple[Any, str]] = {}
        self._iterated: set[int] = set()
        self._fusable: dict[int, bool] = {}
        """Of each optimizer that has stepped."""
        self._models: list[tuple[Any, str, str, Any]] = []
        """An optimizer, a line that makes it, and a name there of the model that it trains."""
        self._lines: set[str] = set()
        self._compile_calls: list[str] = []
        self._errors: dict[str, str] = {}
        self._after(torch.optim.Optimizer, "__init__", self._see_optimizer)
        self._after(torch.utils.data.DataLoader, "__init__", self._see_loader)
        self._after(torch.utils.data.DataLoader, "__iter__", self._see_iteration)
        self._after(torch, "compile", self._see_compile)
        self._after(torch, "set_num_threads", lambda frame, *_, **__: self._lines.update(where.of(frame)))
        register_optimizer_step_post_hook(torch._disable_dynamo(lambda optimizer, *_: self._see_step(optimizer)))

    def _after(self, owner: Any, name: str, see: Callable[..., None]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with self._noting_errors(f"{owner.__name__}.{name}"):
                see(sys._getframe(1), *args, **kwargs)
            return result

        setattr(owner, name, wrapper)

    @contextlib.contextmanager
    def _noting_errors(self, watched: str) -> Iterator[None]:
        """Keep an error from the job. These hooks are in every launch, so it would cost the whole profile."""
        try:
            yield
        except Exception as error:
            self._errors[watched] = f"{type(error).__name__}: {error}"

    def _see_step(self, optimizer: Any) -> None:
        if id(optimizer) not in self._fusable:
            self._fusable[id(optimizer)] = False
            with self._noting_errors("Optimizer.step"):
                self._fusable[id(optimizer)] = _can_be_fused(optimizer)

    def _see_compile(self, frame: FrameType, *_: Any, disable: bool = False, **options: Any) -> None:
        # bitsandbytes decorates helpers that the job may never call
        if not disable and not places.importing_a_library(frame):
            self._compile_calls.append(self._where.nearest(frame))

    def _see_loader(self, frame: FrameType, loader: Any, *_: Any, **__: Any) -> None:
        self._loaders[id(loader)] = loader, self._where.nearest(frame)

    def _see_iteration(self, frame: FrameType, loader: Any) -> None:
        if torch.is_grad_enabled():
            self._iterated.add(id(loader))

    def _see_optimizer(self, frame: FrameType, optimizer: Any, *_: Any, **__: Any) -> None:
        self._optimizers.append((optimizer, self._where.nearest(frame)))
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for outer in places.frames(frame):
            place = self._where.at(outer)
            for name, thing in _names_in(outer).items() if place else ():
                if issubclass(type(thing), torch.nn.Module) and trained <= set(map(id, thing.parameters())):
                    self._models.append((optimizer, place or "", name, thing))

    def models(self, targets: CompileTargets) -> list[dict[str, Any]]:
        """Return each name of a trained model, innermost line first, with what an update calls of it."""
        return [
            {"place": place, "name": name, **targets.describe(model)}
            for optimizer, place, name, model in self._models
            if id(optimizer) in self._fusable
        ]

    def report(self) -> dict[str, Any]:
        loaders = [
            {"place": place, "workers": loader.num_workers, "pinned": loader.pin_memory}
            | {"iterable": isinstance(loader.dataset, torch.utils.data.IterableDataset)}
            for key, (loader, place) in self._loaders.items()
            if key in self._iterated
        ]
        optimizers = [
            {
                "place": place,
                "rule": type(optimizer).__name__,
                "fused": bool(optimizer.defaults.get("fused")),
                "fusable": self._fusable[id(optimizer)],
                "foreach": bool(optimizer.defaults.get("foreach")),
            }
            for optimizer, place in self._optimizers
            if id(optimizer) in self._fusable
        ]
        return {
            "optimizers": optimizers,
            "loaders": loaders,
            "errors": self._errors,
            "lines": sorted(self._lines),
            "compile_calls": self._compile_calls,
            "compiler_disabled": os.environ.get("TORCHDYNAMO_DISABLE") == "1",
            "anomaly_detection": torch.is_anomaly_enabled(),
            **_compilation(self._where),
        }

    def resident(self) -> dict[str, list[Any]]:
        optimizers = [optimizer for optimizer, _ in self._optimizers if id(optimizer) in self._fusable]
        weights = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        states = [state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict)]
        return {
            "weights": weights,
            "gradients": [p.grad for p in weights if p.grad is not None and not p.grad.is_sparse],
            "optimizer state": [value for state in states for value in state.values() if torch.is_tensor(value)],
        }


def _names_in(frame: FrameType) -> dict[str, Any]:
    """Return what the frame's code can name: the globals that it uses, its locals, and attributes of `self`."""
    code = frame.f_code
    named = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    named = {name: thing for name, thing in named.items() if name not in code.co_varnames + code.co_cellvars}
    named.update(frame.f_locals)
    owner = named.pop("self", None)
    named.update({f"self.{name}": thing for name, thing in getattr(owner, "__dict__", {}).items()})
    return named


def _can_be_fused(optimizer: Any) -> bool:
    """Return whether this torch has a fused kernel for the optimizer, its parameters and its gradients."""
    usual = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    if not usual or "fused" not in optimizer.defaults or optimizer.defaults.get("differentiable"):
        return False
    devices = torch.utils._foreach_utils._get_fused_kernels_supported_devices()
    return all(
        p.device.type in devices and p.is_floating_point() and (p.grad is None or p.grad.layout == torch.strided)
        for group in optimizer.param_groups
        for p in group["params"]
    )


def compiled_graphs() -> int:
    utilities = sys.modules.get("torch._dynamo.utils")
    return int(utilities.counters["stats"]["unique_graphs"]) if utilities else 0


def _compilation(where: places.Places) -> dict[str, Any]:
    utilities = sys.modules.get("torch._dynamo.utils")
    breaks, recompiles = [], []
    for found in getattr(utilities, "graph_break_reasons", []):
        stack = [where.written(frame.filename, frame.lineno, frame.name) for frame in reversed(found.user_stack)]
        breaks.append({"place": next(filter(None, stack), ""), "reason": _first_line(found.reason), "count": 1})
    for code, failures in getattr(utilities, "guard_failures", {}).items():
        place = where.written(code.co_filename, code.co_firstlineno, code.co_name) or ""
        recompiles.append({"place": place, "reason": _first_line(str(failures[-1])), "count": len(failures)})
    return {"graphs": compiled_graphs(), "graph_breaks": breaks, "recompiles": recompiles}


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].partition("  #")[0][:200]
