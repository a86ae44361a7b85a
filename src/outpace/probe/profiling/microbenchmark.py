"""Times one module alone, forward and backward, on the arguments that it got in a real update."""

from __future__ import annotations

import statistics
from time import perf_counter
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map

from .. import device
from ..models.model import dtype_name
from .nesting import Nesting

_SECONDS = 1.5
_FEWEST = 5
_WARM_UP = 2


class ModuleTimer:
    def __init__(self, wanted: str, torch_device: Any) -> None:
        self._wanted = {wanted, f"model.{wanted}"}
        self._device = torch_device
        self._module: Any = None
        self._given: Any = None
        self._autocast: Any = None
        self._calls = 0
        self._nesting = Nesting(self._look)
        self._hook: Any = None

    def _look(self, name: str, module: Any, args: Any) -> None:
        if self._module is None and (name in self._wanted or type(module).__name__ in self._wanted):
            # A global hook does not get keyword arguments, so the module needs its own. It is too
            # late to add a pre-hook for this call, so this hook runs after it.
            self._module = module
            self._hook = module.register_forward_hook(self._keep, with_kwargs=True)

    def _keep(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:
            self._calls += 1
            # Drop the key-value cache, which would grow with every call.
            kwargs = {
                name: None if name.startswith(("past_key", "layer_past")) else v
                for name, v in kwargs.items()
            }
            self._given = self._given or tree_map(_leaf, (args, kwargs))
            self._autocast = _autocast_dtype(self._device.type)

    def report(self) -> dict[str, Any]:
        self._nesting.close()
        if self._given is None:
            return {"modules": list(self._nesting.modules)}
        self._hook.remove()
        times: list[tuple[float, float]] = []
        while len(times) < _WARM_UP + _FEWEST or (
            sum(map(sum, times)) < _SECONDS and len(times) < 1000
        ):
            times.append(self._once())
        forward, backward = (statistics.median(column[_WARM_UP:]) for column in zip(*times))
        tensors = [thing for thing in tree_flatten(self._given)[0] if torch.is_tensor(thing)]
        return {
            "inputs": [f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors],
            "calls": self._calls,
            "forward_seconds": forward,
            "backward_seconds": backward,
        }

    def _once(self) -> tuple[float, float]:
        leaves = [*tree_flatten(self._given)[0], *self._module.parameters()]
        with (
            torch.enable_grad(),
            torch.autocast(self._device.type, self._autocast, self._autocast is not None),
        ):
            args, kwargs = tree_map(
                lambda thing: thing.clone() if torch.is_tensor(thing) else thing, self._given
            )
            started = self._now()
            outputs = list(filter(_needs_gradient, tree_flatten(self._module(*args, **kwargs))[0]))
            forward = self._now() - started
        seeds = [torch.ones_like(output) for output in outputs]
        started = self._now()
        if outputs:  # `grad` leaves the job's gradients, and DDP's hooks on them, alone
            torch.autograd.grad(
                outputs, list(filter(_needs_gradient, leaves)), seeds, allow_unused=True
            )
        return forward, self._now() - started

    def _now(self) -> float:
        device.synchronize(self._device)
        return perf_counter()


def _needs_gradient(thing: Any) -> bool:
    return bool(torch.is_tensor(thing) and thing.requires_grad)


def _leaf(thing: Any) -> Any:
    if not torch.is_tensor(thing):
        return thing
    return thing.detach().clone().requires_grad_(thing.requires_grad)


def _autocast_dtype(kind: str) -> Any:
    return torch.autocast(kind).fast_dtype if device.autocasts(kind) else None
