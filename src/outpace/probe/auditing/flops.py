"""Counts a model's floating-point operations, and measures its device's peak rate."""

from __future__ import annotations

import sys
from time import perf_counter
from typing import Any

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

from .. import device, locations


class Counter(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self.in_backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        # Model FLOPs leave out recomputation.
        if not (self.in_backward and locations.recomputing(sys._getframe())):
            self.total += _count(func._overloadpacket, args, kwargs or {}, output)
        return output


def _count(operator: Any, args: Any, kwargs: dict[str, Any], output: Any) -> int:
    if operator in flop_counter.flop_registry:
        dense = flop_counter.flop_registry[operator](*args, **kwargs, out_val=output)
        return int(dense * _density(args))
    name = operator.__name__
    if name.startswith(("mkldnn_rnn_layer", "_cudnn_rnn")) and "flatten" not in name:
        weights = args[1:3] if name.startswith("mkldnn") else [w for w in args[1] if w.dim() == 2]
        steps = args[0].numel() // args[0].shape[-1]
        return int(
            (4 if name.endswith("backward") else 2) * steps * sum(w.numel() for w in weights)
        )
    if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        backward = name.endswith("backward")
        query, key = args[1:3] if backward else args[:2]
        return int((8 if backward else 4) * query.numel() * key.shape[-2])
    return 0


def _density(args: Any) -> float:
    """Return the stored share of a sparse operand, which torch's formulas treat as dense."""
    layouts = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    sparse = [
        argument for argument in args if torch.is_tensor(argument) and argument.layout in layouts
    ]
    return min((tensor._nnz() / max(1, tensor.numel()) for tensor in sparse), default=1.0)


def matmul_peak(torch_device: Any, dtype: Any) -> float:
    """Return the FLOPs per second of the fastest of several large matrix products."""
    size = 1024 if torch_device.type == "cpu" else 8192
    generator = torch.Generator(torch_device).manual_seed(0)
    matrix = torch.randn(size, size, generator=generator, device=torch_device, dtype=dtype)
    product = torch.empty_like(matrix)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.4:
        started = perf_counter()
        torch.mm(matrix, matrix, out=product)
        device.synchronize(torch_device)
        times.append(perf_counter() - started)
    return 2.0 * size**3 / min(times)
