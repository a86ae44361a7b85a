"""Finds what can be compiled: the modules and methods that an update really calls.

`Module.compile` acts only when the module itself is called, and Dynamo skips every `forward`
that is torch's own. So neither a container that is never called nor a plain `Sequential` gains.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from . import places


class CompileTargets:
    def __init__(self, where: places.Places) -> None:
        self._where = where
        self._called: set[int] = set()
        self._methods: dict[int, set[str]] = {}

    def see_call(self, module: Any, frame: FrameType, outermost: bool) -> None:
        """Note a call with gradients, and the method of a larger module that made it."""
        self._called.add(id(module))
        for outer in places.frames(frame) if outermost else ():
            place = self._where.at(outer)
            owner = outer.f_locals.get("self") if place else None
            if place and issubclass(type(owner), torch.nn.Module):
                self._methods.setdefault(id(owner), set()).add(place)
                return

    def describe(self, model: Any) -> dict[str, Any]:
        """Return the fields of a `ModelSite` that say how to compile this model."""
        blocks, *more_blocks = self._lists_of_blocks(model)
        return {
            "called": id(model) in self._called,
            "parts": list(self._parts(model, "")),
            "methods": sorted(self._methods.get(id(model), ())),
            "blocks": blocks,
            "more_blocks": more_blocks,
        }

    def _parts(self, module: Any, path: str) -> Iterator[str]:
        """Yield the outermost modules on which `compile()` acts, as code to follow the model's name."""
        if id(module) in self._called:
            if self._runs_other_code(module):
                yield path
            return
        listed = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
        for name, child in module.named_children():
            if name.isidentifier():
                yield from self._parts(child, f"{path}.{name}")
            elif listed and name.isdecimal():
                yield from self._parts(child, f"{path}[{name}]")

    def _runs_other_code(self, module: Any) -> bool:
        """Return whether it calls a `forward` that is not torch's."""
        return any(
            id(inner) in self._called and not type(inner).forward.__module__.startswith("torch.")
            for inner in module.modules()
        )

    def _lists_of_blocks(self, model: Any) -> list[str]:
        """Return the path of the list of like layers with the most weights, then those of the others of their class."""
        lists = {
            path: module
            for path, module in model.named_modules()
            if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
            and len({type(child) for child in module}) == 1
            and all(id(child) in self._called and self._runs_other_code(child) for child in module)
            and all(part.isidentifier() for part in path.split("."))
        }
        sizes = {path: sum(p.numel() for p in found.parameters()) for path, found in lists.items() if len(found) > 1}
        if not sizes:
            return [""]
        largest = max(sizes, key=lambda path: sizes[path])
        alike = [path for path, found in lists.items() if type(found[0]) is type(lists[largest][0])]
        return [largest, *(path for path in alike if path != largest)]
