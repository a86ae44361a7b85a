"""Where the job sets itself up: the lines that make its optimizer and loaders, and what it calls its model there."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from . import places


class Sites:
    def __init__(self, where: places.Places) -> None:
        self._where = where
        self._optimizers: list[tuple[Any, str]] = []
        self._loaders: dict[int, tuple[Any, str]] = {}
        self._iterated: set[int] = set()
        self._models: list[dict[str, Any]] = []
        self._lines: set[str] = set()
        self._compile_calls: list[str] = []
        _after(torch.optim.Optimizer, "__init__", self._see_optimizer)
        _after(torch.utils.data.DataLoader, "__init__", self._see_loader)
        _after(torch.utils.data.DataLoader, "__iter__", self._see_iteration)
        _after(torch, "compile", self._see_compile)
        _after(torch, "set_num_threads", lambda frame, *_: self._lines.update(where.of(frame)))

    def _see_compile(self, frame: FrameType, *_: Any) -> None:
        if not places.importing_a_library(frame):  # bitsandbytes decorates helpers that the job may never call
            self._compile_calls.append(self._where.nearest(frame))

    def _see_loader(self, frame: FrameType, loader: Any, *_: Any) -> None:
        self._loaders[id(loader)] = loader, self._where.nearest(frame)

    def _see_iteration(self, frame: FrameType, loader: Any) -> None:
        if torch.is_grad_enabled():
            self._iterated.add(id(loader))

    def _see_optimizer(self, frame: FrameType, optimizer: Any, *_: Any) -> None:
        self._optimizers.append((optimizer, self._where.nearest(frame)))
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for outer in places.frames(frame):
            place = self._where.at(outer)
            named = dict(outer.f_locals) if place else {}
            owner = named.pop("self", None)
            named.update({f"self.{name}": thing for name, thing in getattr(owner, "__dict__", {}).items()})
            for name, thing in named.items():
                if issubclass(type(thing), torch.nn.Module) and trained <= set(map(id, thing.parameters())):
                    self._models.append({"place": place, "name": name, "blocks": _blocks(thing)})

    def report(self) -> dict[str, Any]:
        loaders = [
            {"place": place, "workers": loader.num_workers, "pinned": loader.pin_memory}
            | {"iterable": isinstance(loader.dataset, torch.utils.data.IterableDataset)}
            for key, (loader, place) in self._loaders.items()
            if key in self._iterated
        ]
        optimizers = [
            {"place": place, "rule": type(optimizer).__name__, "fused": bool(optimizer.defaults.get("fused"))}
            for optimizer, place in self._optimizers
        ]
        found = {"optimizers": optimizers, "loaders": loaders, "models": self._models, "lines": sorted(self._lines)}
        return {**found, "compile_calls": self._compile_calls, **_compilation(self._where)}

    def resident(self) -> dict[str, list[Any]]:
        optimizers = [optimizer for optimizer, _ in self._optimizers]
        weights = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        states = [state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict)]
        return {
            "weights": weights,
            "gradients": [p.grad for p in weights if p.grad is not None and not p.grad.is_sparse],
            "optimizer state": [value for state in states for value in state.values() if torch.is_tensor(value)],
        }


def _after(owner: Any, name: str, see: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        see(sys._getframe(1), *args)
        return result

    setattr(owner, name, wrapper)


def _blocks(model: Any) -> str:
    """The path of the list of like layers that holds most of the weights."""
    stacks = {
        path: sum(p.numel() for p in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
        and len(module) > 1
        and len({type(child) for child in module}) == 1
        and all(part.isidentifier() for part in path.split("."))
    }
    return max(stacks, key=lambda path: stacks[path], default="")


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
