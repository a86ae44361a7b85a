"""Looks at each model once: its number formats and dropout, and perturbs it if that is planned."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .. import device, patching
from ..auditing import formats, sketch
from ..models import quantised
from ..models.model import dtype_name


def has_weights(module: Any) -> bool:
    """Return whether the module is a model, and not a loss, an activation or a transform."""
    return (
        isinstance(module, torch.jit.ScriptModule)
        or any(True for _ in module.parameters())
        or any(hasattr(each, "_packed_params") for each in module.modules())
    )


class Weights:
    def __init__(self, perturbation: float) -> None:
        self._perturbation = perturbation
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.formats: set[str] = set()
        self.drops_out = False

    def install(self) -> None:
        def entering(enter: patching.Original, context: Any, /) -> Any:
            if getattr(context, "_enabled", False):
                self.formats.add(f"{dtype_name(context.fast_dtype)} autocast")
            return enter(context)

        patching.wrap_unless_compiling(torch.autocast, "__enter__", entering)

    def before_a_call(self, model: Any) -> None:
        if not self._perturbation or model in self._models:
            return
        for number, weight in enumerate(model.parameters()):
            if id(weight) not in self._parameters and not quantised.is_packed(weight):
                self._parameters[id(weight)] = weight
                with torch.inference_mode(weight.is_inference()):
                    sketch.perturb(weight, self._perturbation, number)

    def after_a_call(self, model: Any) -> None:
        if model in self._models:
            return
        self._models.add(model)
        for weight in model.parameters():
            if not quantised.is_packed(weight):
                self.formats.add(f"{dtype_name(weight.dtype)} weights")
            if device.computing(weight).type == "cuda":
                self.formats |= formats.cuda_flags() & {"tf32 matmul"}
                if weight.dim() > 2:
                    self.formats |= formats.cuda_flags() & {"tf32 convolution"}
        self.formats |= {f"{name} weights" for name in quantised.formats(model)}
        for module in model.modules():
            if hasattr(module, "_packed_params"):
                self.formats.add("8-bit int8 weights")
            self.drops_out |= (
                isinstance(module, torch.nn.Dropout) and module.training and (module.p > 0)
            )
