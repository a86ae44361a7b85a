"""Hands tensors to the harness through a file, as float64."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import torch

from .. import device
from . import service

_MOST_VALUES = 1 << 22


def write(name: str, tensors: dict[str, Any]) -> list[dict[str, Any]]:
    """Write the tensors to the temporary file `name`, and return the file's layout.

    For a very large tensor the file holds evenly spaced values, ending with the last one.
    """
    layout = []
    with open(os.path.join(service.config()["temporary"], name), "wb") as file:
        for key, tensor in tensors.items():
            flat = device.local(tensor).reshape(-1)
            stride = flat.numel() // _MOST_VALUES * 2 + 1
            values = (
                flat[(flat.numel() - 1) % stride :: stride].cpu().to(torch.float64).contiguous()
            )
            file.write(ctypes.string_at(values.data_ptr(), 8 * values.numel()))
            layout.append(
                {
                    "name": key,
                    "shape": list(tensor.shape),
                    "dtype": str(tensor.dtype)[6:],
                    "count": len(values),
                }
            )
    return layout
