"""Replaces the gradients with seeded ones before a step, so that two runs hold the same weights at every update.

A seeded value depends on the update's number, the parameter's shape and the element's index in the whole
parameter. So it is the same however the parameter is named, sharded or placed.
"""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch

from . import device, model, sketch
from .engines import Engine

_PERIOD = 65537  # prime, so that no two nearby rows get the same values


def is_possible(optimizer: Any) -> bool:
    """Return whether the optimizer has yet to read the gradients, and reads them once. L-BFGS searches along them."""
    if isinstance(optimizer, Engine):
        return optimizer.can_set_gradients
    return isinstance(optimizer, torch.optim.Optimizer) and not isinstance(optimizer, torch.optim.LBFGS)


def steer(optimizer: Any, sizes: dict[str, float], update: int, loss_scale: float, perturbation: float) -> None:
    """Overwrite each gradient whose shape is in `sizes` with values of that root mean square, before the loss scale."""
    generator = torch.Generator().manual_seed(update)
    values = torch.randn(_PERIOD, generator=generator, device="cpu", dtype=torch.float32)
    if perturbation:  # the tolerance must cover an optimizer that magnifies rounding
        sketch.perturb(values, perturbation, seed=-update)
    for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad):
        shape = str(model.shape_of(parameter))
        if shape not in sizes:
            continue
        own = values.roll(zlib.crc32(shape.encode()) % _PERIOD) * (sizes[shape] * loss_scale)
        if isinstance(optimizer, Engine):
            if (whole := optimizer.gradient(parameter)) is not None:
                optimizer.set_gradient(parameter, _repeated(own, whole, whole.shape))
        elif parameter.grad is not None and not parameter.grad.is_sparse:
            _fill(parameter, own)


def _fill(parameter: Any, values: Any) -> None:
    if not hasattr(parameter, "full_tensor"):
        target = device.local(parameter.grad)
        target.copy_(_repeated(values, target, target.shape))
        return
    from torch.distributed._tensor import DTensor, Replicate

    mesh = parameter.device_mesh
    shard = device.local(parameter.grad)
    whole = DTensor.from_local(_repeated(values, shard, parameter.shape), mesh, [Replicate()] * mesh.ndim)
    parameter.grad = whole.redistribute(placements=parameter.placements).to(shard.device)


def _repeated(values: Any, like: Any, shape: Any) -> Any:
    count = math.prod(shape)
    return values.to(like.device, like.dtype).repeat(count // _PERIOD + 1)[:count].view(shape)
