"""The number formats that no parameter's dtype shows: autocast, TF32, gathered weights, reductions and sums."""

from __future__ import annotations

from typing import Any

import torch

from . import engines, quantised
from .model import dtype_name

_HALVES = ("float16", "bfloat16")
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")


class Formats:
    def __init__(self) -> None:
        self._autocast: set[tuple[str, str]] = set()
        self._policies: set[str] = set()
        self._flags: set[str] = set()
        self._attention: set[str] = set()
        self._quantised: set[str] = set()
        self._uses_cudnn = False

    def see_autocast(self, context: Any) -> None:
        if context._enabled and torch.is_grad_enabled():
            self._autocast.add((context.device, dtype_name(context.fast_dtype)))

    def see_model(self, root: Any) -> None:
        """FSDP computes on copies in another format, with no autocast."""
        self._quantised |= quantised.formats(root)
        for module in root.modules():
            self._uses_cudnn |= isinstance(module, (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase))
            sharded = hasattr(type(module), "_get_fsdp_state")
            policy = module._get_fsdp_state()._mp_policy if sharded else vars(module).get("mixed_precision")
            weights = dtype_name(getattr(policy, "param_dtype", None))
            reduction = dtype_name(getattr(policy, "reduce_dtype", None) or weights)
            hooks = " ".join(getattr(hook, "__name__", "") for hook, _ in vars(module).get("_comm_hooks", ()))
            reduction = "bfloat16" if "bf16_" in hooks else "float16" if "fp16_" in hooks else reduction
            self._policies |= {f"{weights} gathered weights"} if weights in _HALVES else set()
            self._policies |= {f"{reduction} reduction"} if reduction in _HALVES else set()

    def see_flags(self, kind: str) -> None:
        """At each forward pass, since a job may set them for that pass alone."""
        if kind == "cuda":
            self._flags |= cuda_flags()
            backends = torch.backends.cuda
            self._attention |= {name for name in _ATTENTION if getattr(backends, f"{name}_sdp_enabled", bool)()}

    def summary(self, kind: str, parameters: dict[str, Any]) -> dict[str, Any]:
        autocast = {dtype for place, dtype in self._autocast if place == kind}
        stored = {parameter["dtype"] for parameter in parameters.values()}
        used = autocast | stored | {policy.split()[0] for policy in self._policies if "weights" in policy}
        reductions = {dtype_name(seen.engine.communication_data_type) for seen in engines.running} - stored
        convolves = self._uses_cudnn or any(len(parameter["shape"]) > 3 for parameter in parameters.values())
        has_tf32 = kind == "cuda" and torch.cuda.get_device_capability()[0] >= 8
        flags = {flag for flag in self._flags if flag.split()[0] in used}
        # cuDNN's flag is on by default, and must not stand in for that of the matrix products.
        flags |= self._flags & {"tf32 convolution"} if has_tf32 and convolves else set()
        return {
            "autocast": sorted(autocast),
            "tf32": has_tf32 and "tf32 matmul" in self._flags,
            "formats": sorted(self._policies | flags | {f"{dtype} reduction" for dtype in reductions}),
            "quantised": sorted(self._quantised),
            "attention_kernels": sorted(self._attention),
        }


def cuda_flags() -> set[str]:
    """Each begins with the format that it concerns."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    low_attention = getattr(cuda, "fp16_bf16_reduction_math_sdp_allowed", bool)()
    states = {
        "tf32 matmul": _allows_tf32(matmul),
        "tf32 convolution": _allows_tf32(getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)),
        "float16 accumulation": getattr(matmul, "allow_fp16_accumulation", False),
        "float16 products summed in float32": not matmul.allow_fp16_reduced_precision_reduction,
        "bfloat16 products summed in float32": not matmul.allow_bf16_reduced_precision_reduction,
        **{f"{half} sums in SDPA": low_attention for half in _HALVES},
    }
    return {name for name, state in states.items() if state}


def _allows_tf32(flags: Any) -> bool:
    # torch 2.9 added `fp32_precision`, and refuses to read the old flag once a job has set the new one.
    precision = getattr(flags, "fp32_precision", None)
    return bool(precision == "tf32" or (precision is None and flags.allow_tf32))
