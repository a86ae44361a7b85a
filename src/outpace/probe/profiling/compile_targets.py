"""Finds what can be compiled: the modules and methods that an update really calls.

`Module.compile` acts only when the module itself is called, and Dynamo skips every `forward`
that is torch's own. So neither a container that is never called nor a plain `Sequential` gains.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .. import locations


class CompileTargets:
    def __init__(self, where: locations.Locations) -> None:
        self._where = where
        self._called: set[int] = set()
        self._methods: dict[int, set[str]] = {}

    def see_call(self, module: Any, frame: FrameType, outermost: bool) -> None:
        """Note a call with gradients, and the method of a larger module that made it."""
        self._called.add(id(module))
        for outer in locations.frames(frame) if outermost else ():
            location = self._where.at(outer)
            owner = outer.f_locals.get("self") if location else None
            if location and issubclass(type(owner), torch.nn.Module):
                self._methods.setdefault(id(owner), set()).add(location)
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
        """Yield the outermost modules on which `compile()` acts.

        Each is written as code to append to the model's name, such as `.layers[0]`.
        """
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
        """Return whether an update calls a `forward` in this module that is not torch's own."""
        return any(
            id(inner) in self._called and not type(inner).forward.__module__.startswith("torch.")
            for inner in module.modules()
        )

    def _lists_of_blocks(self, model: Any) -> list[str]:
        """Return the paths of the lists whose layers are all of one class.

        The list with the most weights comes first, then the other lists of the same class of layer.
        If there is none, the only path is empty.
        """
        lists = {
            path: module
            for path, module in model.named_modules()
            if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
            and len({type(child) for child in module}) == 1
            and all(id(child) in self._called and self._runs_other_code(child) for child in module)
            and all(part.isidentifier() for part in path.split("."))
        }
        sizes = {
            path: sum(p.numel() for p in found.parameters())
            for path, found in lists.items()
            if len(found) > 1
        }
        if not sizes:
            return [""]
        largest = max(sizes, key=lambda path: sizes[path])
        alike = [path for path, found in lists.items() if type(found[0]) is type(lists[largest][0])]
        return [largest, *(path for path in alike if path != largest)]
