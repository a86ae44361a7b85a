"""Recognises quantised weights, whose stored codes must not be perturbed or converted."""

from __future__ import annotations

import math
from typing import Any

import torch

from .. import device


def is_packed(tensor: Any) -> bool:
    """Return whether the tensor holds anything but plain floats of 16 bits or more."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.element_size() < 2:
        return True
    # bitsandbytes can pack 4-bit codes into a float tensor, and a torchao tensor reports a float
    # dtype while its inner tensors hold codes.
    return getattr(tensor, "quant_state", None) is not None or _codes(tensor) is not None


def _codes(tensor: Any) -> Any:
    """Return the largest inner tensor of a wrapper subclass, if that one is packed."""
    inner = tensor
    while hasattr(inner, "__tensor_flatten__"):
        parts = [getattr(inner, name) for name in inner.__tensor_flatten__()[0]]
        # A DTensor lists its mesh among the parts, which is not a tensor.
        inner = max(filter(torch.is_tensor, parts), key=lambda part: part.numel())
    return inner if inner is not tensor and is_packed(inner) else None


def logical_shape(tensor: Any) -> Any:
    return getattr(getattr(tensor, "quant_state", None), "shape", None) or tensor.shape


def formats(root: Any) -> set[str]:
    """Return a model's quantised formats, such as `4-bit nf4` and `8-bit float8_e4m3fn`."""
    found = set()
    for module in root.modules():
        weights = [tensor for tensor in module.parameters(recurse=False) if is_packed(tensor)]
        weights += [
            tensor
            for name, tensor in module.named_buffers(recurse=False)
            if _is_weight(name, tensor)
        ]
        if weights:
            found.add(_format(module, max(weights, key=lambda tensor: tensor.numel())))
    return found


def _is_weight(name: str, buffer: Any) -> bool:
    """Return whether a buffer holds quantised codes, and not a mask or indexes."""
    if (
        not is_packed(buffer)
        or buffer.dtype in (torch.bool, torch.int64)
        or buffer.is_meta
        or not buffer.numel()
    ):
        return False
    if buffer.is_floating_point() or "weight" in name:
        return True
    return buffer.element_size() == 1 and int(device.local(buffer).max()) > 1


def _format(module: Any, tensor: Any) -> str:
    inner = _codes(tensor)
    codes = tensor if inner is None else inner
    stored_bits = 8 * codes.element_size() * codes.numel()
    values = math.prod(logical_shape(tensor))
    if inner is None and hasattr(module, "in_features") and hasattr(module, "out_features"):
        values = module.in_features * module.out_features
    quant_type = getattr(getattr(tensor, "quant_state", None), "quant_type", None)
    kind = quant_type or str(codes.dtype).replace("torch.", "")
    return f"{max(1, round(stored_bits / max(1, values)))}-bit {kind}"
