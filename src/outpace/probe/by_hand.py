"""Finds the updates of a job that has no optimizer.

An update ends at a marker (`torch.outpace_update`), or else where the job calls
`model.zero_grad()`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import device
from .models import model


class _Marked:
    """A stand-in for the optimizer. Journals store this class's name, so it must not change."""

    def __init__(self, parameters: list[Any]) -> None:
        self.param_groups = [{"params": parameters}]
        self.state: dict[Any, Any] = {}


class ByHand:
    """Calls `step` with a stand-in optimizer at each update of a job that has no optimizer."""

    def __init__(self, step: Callable[[Any], None]) -> None:
        self._marked: _Marked | None = None
        self._step = step
        self._guessing = True
        self._first_sums: dict[int, float] = {}

    def install(self, guarded: Callable[..., Any]) -> None:
        create = torch.optim.Optimizer.__init__
        backward = torch.Tensor.backward
        clear = torch.nn.Module.zero_grad
        see_clearing = torch._disable_dynamo(guarded(self._see_clearing))

        @functools.wraps(create)
        def create_optimizer(*args: Any, **kwargs: Any) -> None:
            self._guessing = False
            restore()
            create(*args, **kwargs)

        def restore() -> None:
            if torch.Tensor.backward is first_backward:
                torch.Tensor.backward = backward

        @functools.wraps(backward)
        def first_backward(*args: Any, **kwargs: Any) -> None:
            restore()
            if self._guessing and torch.nn.Module.zero_grad is clear:
                self._first_sums = {
                    id(p): _sum(p) for root in model.root_modules() for p in _trained(root)
                }
                torch.nn.Module.zero_grad = zero_grad
            backward(*args, **kwargs)

        @functools.wraps(clear)
        def zero_grad(module: Any, *args: Any, **kwargs: Any) -> None:
            if self._guessing:
                see_clearing(module)
            clear(module, *args, **kwargs)

        torch.optim.Optimizer.__init__ = create_optimizer
        torch.Tensor.backward = first_backward
        torch.outpace_update = guarded(self._see_marker)

    def _see_marker(self, trained: Any) -> None:
        self._guessing = False
        self._marked = self._marked or _Marked(_trained(trained))
        self._step(self._marked)

    def _see_clearing(self, module: Any) -> None:
        """Count a call of `zero_grad` as an update, once the weights have moved.

        Passes that leave the weights alone, such as a calibration before the optimizer is made, are
        not updates.
        """
        parameters = _trained(module)
        if not self._marked and any(self._has_moved(parameter) for parameter in parameters):
            self._marked = _Marked(parameters)
        ours = (
            self._marked
            and parameters
            and parameters[0] is self._marked.param_groups[0]["params"][0]
        )
        if ours and any(parameter.grad is not None for parameter in parameters):
            self._step(self._marked)

    def _has_moved(self, parameter: Any) -> bool:
        first_sum = self._first_sums.get(id(parameter))
        return first_sum is not None and first_sum != _sum(parameter)


def _trained(holder: Any) -> list[Any]:
    parameters = holder.parameters() if hasattr(holder, "parameters") else holder
    return [
        p
        for p in parameters
        if p.requires_grad and not (p.is_meta or torch.nn.parameter.is_lazy(p))
    ]


def _sum(parameter: Any) -> float:
    return float(device.local(parameter).abs().sum(dtype=torch.float32))
