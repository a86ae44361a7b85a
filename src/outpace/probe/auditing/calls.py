"""Sees the job's outermost module calls, and none of the calls inside them.

`Module.__call__` is replaced only while no module is running. A compiled model therefore traces the
real one, and gets the same graph in an audit as in a timed run.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import imports, patching


class OutermostCalls:
    def __init__(
        self, enter: Callable[[Any, Any, Any], Any], leave: Callable[[Any, Any], None]
    ) -> None:
        """Prepare to call `enter` before each outermost module call, and `leave` after it.

        `leave(token, output)` gets the token that `enter(module, args, kwargs)` returned, or None.
        """
        real = torch.nn.Module.__call__
        self._real = real
        self._pauses = 1

        @torch._disable_dynamo  # type: ignore[untyped-decorator]
        def before(module: Any, args: Any, kwargs: Any) -> Any:
            self._pause(1)
            # `torch.compile(model)` binds this `__call__`, so it is reached again from inside the
            # compiled wrapper's call.
            return enter(module, args, kwargs) if self._pauses == 1 else None

        @torch._disable_dynamo  # type: ignore[untyped-decorator]
        def after(token: Any, output: Any) -> None:
            leave(token, output)
            self._pause(-1)

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            token = before(module, args, kwargs)
            output = None
            try:
                output = real(module, *args, **kwargs)
                return output
            finally:
                after(token, output)

        self._watching = call

    def install(self) -> None:
        self._pause(-1)
        # Dynamo remembers the `__call__` that it finds when it is imported.
        imports.around("torch._dynamo", lambda module: self.paused())

        @patching.wrap(torch, "compile")
        def compile_with_breaks(compile_: patching.Original, /, *args: Any, **kwargs: Any) -> Any:
            # A compiled training step has to break its graph where it calls the model.
            return compile_(*args, **{**kwargs, "fullgraph": False})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pause(1)
        try:
            yield
        finally:
            self._pause(-1)

    def _pause(self, change: int) -> None:
        self._pauses += change
        torch.nn.Module.__call__ = self._real if self._pauses else self._watching
