"""Records the number formats that no parameter's dtype shows.

These are the formats of autocast, TF32, gathered weights, reductions and sums.
"""

from __future__ import annotations

from typing import Any

import torch

from ..models import engines, quantised
from ..models.model import dtype_name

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
        """Record a model's quantised formats, and those of its gathered weights and reductions.

        FSDP computes on copies of the weights in another format, with no autocast.
        """
        self._quantised |= quantised.formats(root)
        for module in root.modules():
            self._uses_cudnn |= isinstance(
                module, (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase)
            )
            sharded = hasattr(type(module), "_get_fsdp_state")
            policy = (
                module._get_fsdp_state()._mp_policy
                if sharded
                else vars(module).get("mixed_precision")
            )
            weights = dtype_name(getattr(policy, "param_dtype", None))
            reduction = dtype_name(getattr(policy, "reduce_dtype", None) or weights)
            hooks = " ".join(
                getattr(hook, "__name__", "") for hook, _ in vars(module).get("_comm_hooks", ())
            )
            if "bf16_" in hooks:
                reduction = "bfloat16"
            elif "fp16_" in hooks:
                reduction = "float16"
            if weights in _HALVES:
                self._policies.add(f"{weights} gathered weights")
            if reduction in _HALVES:
                self._policies.add(f"{reduction} reduction")

    def see_flags(self, kind: str) -> None:
        """Record CUDA's flags. Call it at each forward pass: a job may set them for that alone."""
        if kind == "cuda":
            self._flags |= cuda_flags()
            backends = torch.backends.cuda
            self._attention |= {
                name for name in _ATTENTION if getattr(backends, f"{name}_sdp_enabled", bool)()
            }

    def summary(self, kind: str, parameters: dict[str, Any]) -> dict[str, Any]:
        autocast = {dtype for device_type, dtype in self._autocast if device_type == kind}
        stored = {parameter["dtype"] for parameter in parameters.values()}
        gathered = {policy.split()[0] for policy in self._policies if "weights" in policy}
        used = autocast | stored | gathered
        communicated = {dtype_name(seen.engine.communication_data_type) for seen in engines.running}
        reductions = communicated - stored
        convolves = self._uses_cudnn or any(
            len(parameter["shape"]) > 3 for parameter in parameters.values()
        )
        has_tf32 = kind == "cuda" and torch.cuda.get_device_capability()[0] >= 8
        flags = {flag for flag in self._flags if flag.split()[0] in used}
        # cuDNN's flag is on by default, and must not stand in for that of the matrix products.
        if has_tf32 and convolves:
            flags |= self._flags & {"tf32 convolution"}
        return {
            "autocast": sorted(autocast),
            "tf32": has_tf32 and "tf32 matmul" in self._flags,
            "formats": sorted(
                self._policies | flags | {f"{dtype} reduction" for dtype in reductions}
            ),
            "quantised": sorted(self._quantised),
            "attention_kernels": sorted(self._attention),
        }


def cuda_flags() -> set[str]:
    """Return the precision flags that are in effect. Each name starts with its format."""
    cuda = torch.backends.cuda
    matmul = torch.backends.cuda.matmul
    low_attention = getattr(cuda, "fp16_bf16_reduction_math_sdp_allowed", bool)()
    states = {
        "tf32 matmul": _allows_tf32(matmul),
        "tf32 convolution": _allows_tf32(
            getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)
        ),
        "float16 accumulation": getattr(matmul, "allow_fp16_accumulation", False),
        "float16 products summed in float32": not matmul.allow_fp16_reduced_precision_reduction,
        "bfloat16 products summed in float32": not matmul.allow_bf16_reduced_precision_reduction,
        **{f"{half} sums in SDPA": low_attention for half in _HALVES},
    }
    return {name for name, state in states.items() if state}


def _allows_tf32(flags: Any) -> bool:
    # torch 2.9 added `fp32_precision`. Once a job has set it, torch refuses to read the old flag.
    precision = getattr(flags, "fp32_precision", None)
    return bool(precision == "tf32" or (precision is None and flags.allow_tf32))
