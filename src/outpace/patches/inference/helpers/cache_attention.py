"""A KV cache for a model that has none, and whose attention is torch's fused one."""

import functools
from typing import Any

import torch


@functools.cache
def cache_keys_and_values(model: Any) -> None:
    """Make the model compute only the last token where its input extends the previous one.

    Such a call returns outputs for the last position alone.
    """
    stacks = (torch.nn.ModuleList, torch.nn.Sequential)
    blocks = max(
        (module for module in model.modules() if isinstance(module, stacks)),
        key=lambda stack: sum(weight.numel() for weight in stack.parameters()),
    )
    run = model.forward
    seen = None
    cache: list[Any] = []

    class Attending(torch.overrides.TorchFunctionMode):
        def __init__(self, earlier: "list[Any]") -> None:
            super().__init__()
            self.earlier = earlier

        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is not torch.nn.functional.scaled_dot_product_attention:
                return function(*args, **(kwargs or {}))
            query, keys, values = args[:3]
            if self.earlier:
                old_keys, old_values = self.earlier.pop(0)
                keys = torch.cat([old_keys, keys], -2)
                values = torch.cat([old_values, values], -2)
                kwargs = {**kwargs, "is_causal": False}  # the last token sees all the others
            cache.append((keys, values))
            return function(query, keys, values, *args[3:], **kwargs)

    @functools.wraps(run)
    def forward(tokens: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal seen
        if args or kwargs or model.training:
            return run(tokens, *args, **kwargs)
        extends = seen is not None and cache and torch.equal(tokens[:, :-1], seen)
        earlier = list(cache) if extends else []
        cache.clear()
        seen = tokens.clone()
        last_only = blocks[0].register_forward_pre_hook(
            lambda block, given: (given[0][:, -1:], *given[1:]) if extends else None
        )
        with last_only, torch.no_grad(), Attending(earlier):
            return run(tokens)

    model.forward = forward
