"""Acts when the job imports a module, without importing it first."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from typing import Any


def around(name: str, context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Run the first import of `name` inside `context(module)`."""
    if name in sys.modules:
        with context(sys.modules[name]):
            return
    sys.meta_path.insert(0, _Watcher(name, context))


def after(name: str, action: Callable[[Any], None]) -> None:
    """Call `action(module)` after the first import of `name`, or now if it is already imported."""

    @contextlib.contextmanager
    def context(module: Any) -> Iterator[None]:
        yield
        action(module)

    around(name, context)


def relocate(project: str, copy: str, patched: list[str]) -> None:
    """Load patched files from the copy, even where an editable install points at the original."""
    moves = {
        os.path.join(project, name): os.path.join(copy, name)
        for name in patched
        if name.endswith(".py")
    }
    if moves:
        sys.meta_path.insert(0, _Relocator(moves))


class _Finder:
    def _ask_later_finders(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        finders: list[Any] = sys.meta_path
        for finder in finders[finders.index(self) + 1 :]:
            find_spec = getattr(finder, "find_spec", lambda *_: None)
            spec: ModuleSpec | None = find_spec(name, path, target)
            if spec is not None:
                return spec
        return None


class _Watcher(_Finder):
    def __init__(self, name: str, context: Callable[[Any], AbstractContextManager[None]]) -> None:
        self._name = name
        self._context = context
        self.done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Libraries may look a module up without loading it, so watch until it has been loaded.
        if name != self._name or self.done:
            return None
        spec: Any = self._ask_later_finders(name, path, target)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)
        return spec  # type: ignore[no-any-return]

    def load(self, loader: Any, module: Any) -> None:
        self.done = True
        module.__loader__ = loader
        module.__spec__.loader = loader
        with self._context(module):
            loader.exec_module(module)


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._watcher.load(self._loader, module)


class _Relocator(_Finder):
    def __init__(self, moves: dict[str, str]) -> None:
        self._moves = moves

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = self._ask_later_finders(name, path, target)
        moved = spec and spec.origin and self._moves.get(os.path.realpath(spec.origin))
        if spec is None or not moved:
            return spec
        return importlib.util.spec_from_file_location(
            name, moved, submodule_search_locations=spec.submodule_search_locations
        )
