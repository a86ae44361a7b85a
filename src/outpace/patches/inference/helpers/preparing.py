"""Small changes to a model. Each is made once, however often it is asked for."""

import functools
from typing import Any

import torch


@functools.cache
def drop_gradients(model: Any) -> None:
    """Keep autograd from recording the model's calls."""
    model.requires_grad_(False)


@functools.cache
def use_channels_last(model: Any) -> None:
    model.to(memory_format=torch.channels_last)


@functools.cache
def use_fused_attention(model: Any) -> None:
    model.set_attn_implementation("sdpa")


@functools.cache
def multiply_with_onednn(model: Any) -> None:
    """Run float32 linear layers on a CPU with oneDNN, which is faster than MKL on some CPUs."""

    def linear(layer: Any, plain: Any, values: Any) -> Any:
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        if (
            not (values.is_cpu and values.dtype == weight.dtype == torch.float32)
            or torch.is_autocast_enabled("cpu")
            or (torch.is_grad_enabled() and (values.requires_grad or weight.requires_grad))
        ):
            return plain(values)
        return torch.ops.mkldnn._linear_pointwise(values, weight, layer.bias, "none", [], "")

    for layer in model.modules() if torch.backends.mkldnn.is_available() else ():
        # Conv1D is the transposed linear layer of transformers' GPT-2.
        if type(layer) is torch.nn.Linear or type(layer).__name__ == "Conv1D":
            layer.forward = functools.partial(linear, layer, layer.forward)


@functools.cache
def use_static_cache(model: Any) -> None:
    """Make `generate` allocate its KV cache once. On a GPU it then compiles its steps."""
    model.generation_config.cache_implementation = "static"


@functools.cache
def always_cache(model: Any) -> None:
    """Make `generate` keep its keys and values."""
    generate = model.generate
    model.generate = lambda *args, **kwargs: generate(*args, **{**kwargs, "use_cache": True})


@functools.cache
def compile_forward(model: Any) -> None:
    model.forward = torch.compile(model.forward)


@functools.cache
def compute_in_bfloat16(model: Any) -> None:
    """Run the model under autocast, and return its outputs as float32."""
    run = model.forward
    device = next(model.parameters()).device.type

    def widened(tensor: Any) -> Any:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    @functools.wraps(run)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, torch.bfloat16):
            output = run(*args, **kwargs)
        return torch.utils._pytree.tree_map_only(torch.Tensor, widened, output)

    model.forward = forward


@functools.cache
def multiply_in_tf32(model: Any) -> None:
    torch.set_float32_matmul_precision("high")
