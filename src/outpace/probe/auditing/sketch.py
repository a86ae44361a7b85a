"""Computes a tensor's fingerprint: its norm and 16 seeded projections.

The projections are linear and keep lengths on average, so the distance between two fingerprints
estimates the distance between the tensors, and a weight update is the difference of two
fingerprints. They are taken in float64, a slice at a time: TF32 and autocast cannot affect them,
and they need little memory.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import device

_WIDTH = 1021  # prime, so that the fold does not line up with the tensor's own rows
_PERIOD = 16384
_SLICE = 64 * _PERIOD


def exact_type(torch_device: Any) -> Any:
    return torch.float32 if torch_device.type == "mps" else torch.float64


@functools.cache
def _patterns(torch_device: Any) -> tuple[Any, Any]:
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (4, _PERIOD), generator=generator, device="cpu") * 2 - 1
    mixing = torch.randn(4, _WIDTH, 4, generator=generator, device="cpu", dtype=torch.float32) / 4
    dtype = exact_type(torch_device)
    return signs.to(torch_device, dtype), mixing.to(torch_device, dtype)


def fingerprint(tensor: Any) -> list[float]:
    flat = device.local(tensor).reshape(-1)
    signs, mixing = _patterns(flat.device)
    rows = 128 if flat.device.type == "cpu" else 2048
    folded = signs.new_zeros(4, _WIDTH)
    squares = signs.new_zeros(1)
    for number, part in enumerate(flat.split(rows * _WIDTH)):
        part = part.to(signs.dtype)
        squares += part.dot(part)
        if part.numel() % _WIDTH:
            part = torch.nn.functional.pad(part, (0, -part.numel() % _WIDTH))
        part = part.view(-1, _WIDTH)
        first = number * rows % _PERIOD
        folded.addmm_(signs[:, first : first + len(part)], part)
    projections = (folded[:, :, None] * mixing).sum(1).flatten()
    values: list[float] = torch.cat([squares.sqrt(), projections]).tolist()
    return values


def row_fingerprints(rows: Any) -> list[list[float]]:
    """Return the norm and two projections of each row. Zeros at a row's end change nothing."""
    width = rows.shape[1]
    signs = _patterns(rows.device)[0][:2].repeat(1, min(width, _SLICE - 1) // _PERIOD + 1)
    found = []
    for some in rows.split(max(1, _SLICE // max(1, width))):
        sums = signs.new_zeros(len(some), 3)
        for part in some.split(_SLICE, dim=1):
            part = part.to(signs.dtype)
            sums[:, 0] += part.square().sum(1)
            sums[:, 1:] += part @ signs[:, : part.shape[1]].T
        sums[:, 0].sqrt_()
        found += sums.tolist()
    return found


def perturb(tensor: Any, size: float, seed: int) -> None:
    """Change each value by a random relative error of about `size`, as rounding would.

    Every rank draws the same errors.
    """
    values = device.local(tensor.data)
    if not values.is_floating_point() or not values.numel() or values.is_meta:
        return
    generator = torch.Generator(values.device).manual_seed(seed)
    values = torch.atleast_1d(values)
    for part in values.split(max(1, (1 << 20) * len(values) // values.numel())):
        noise = torch.randn(
            part.shape, generator=generator, device=part.device, dtype=torch.float32
        )
        part.copy_(part + part * noise * size)
