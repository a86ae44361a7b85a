"""Fixes a job's randomness, to compare two correct runs that use the random stream differently.

Dropout becomes a scaling by `1 - p/2`. Unlike turning it off, that keeps a changed rate or a
removed call visible in the loss and the gradients. Evaluation draws its samples from a stream of
its own.
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

_FUNCTIONS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)


def fix() -> None:
    """Replace dropout with a scaling, and give evaluation's draws a generator of their own."""
    _scale_for_dropout()
    aside = torch.Generator().manual_seed(0)
    # torch lists, once, the functions that obey the default device. It must list the real ones.
    importlib.import_module("torch.utils._device")._device_constructors()
    for name in ("randint", "randperm"):
        setattr(torch, name, functools.partial(_draw, getattr(torch, name), aside))


def _draw(draw: Callable[..., Any], aside: Any, *args: Any, **kwargs: Any) -> Any:
    # Inductor traces draws of its own to build its patterns, and cannot take a generator there.
    traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
    if (
        not (torch.is_grad_enabled() or traced)
        and str(kwargs.get("device") or torch.get_default_device()) == "cpu"
    ):
        kwargs["generator"] = kwargs.get("generator") or aside
    return draw(*args, **kwargs)


def _scale_for_dropout() -> None:
    # This cache identifies functions by name, so it would confuse these graphs with the real ones.
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    functional = torch.nn.functional
    attend = functional.scaled_dot_product_attention

    def scaling(divisor: int) -> Callable[..., Any]:
        def fixed_dropout(
            input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
        ) -> Any:
            return input * (1 - p / divisor) if training and p else input

        return fixed_dropout

    # Each kind has a factor of its own, so that swapping one for another shows too.
    for divisor, name in enumerate(_FUNCTIONS, 2):
        setattr(functional, name, scaling(divisor))
    plain = functional.dropout

    def fixed_attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kw: Any,
    ) -> Any:
        return plain(attend(query, key, value, attn_mask, 0.0, *args, **kw), dropout_p)

    functional.scaled_dot_product_attention = fixed_attention


def silence(root: Any) -> None:
    """Turn off the kinds of dropout that draw in native code or in the module's own code.

    The `model` check compares their rates.
    """
    for module in root.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.dropout = 0.0
        if type(vars(module).get("layerdrop")) is float:
            module.layerdrop = 0.0
        name = "p" if type(module).__name__ == "StochasticDepth" else "drop_prob"
        if type(rate := vars(module).get(name)) is float and rate and not module._modules:
            setattr(module, name, 0.0)
            module.register_forward_hook(functools.partial(_scale_branch, 1 - rate / 9))


def _scale_branch(factor: float, module: Any, args: Any, output: Any) -> Any:
    return output * factor if module.training and torch.is_tensor(output) else output
