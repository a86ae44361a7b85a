"""A cache for any causal model that is given its whole text again at each step."""

import functools
from typing import Any

import torch


@functools.cache
def cache_projections(model: Any) -> None:
    """Make each linear layer compute only the last token where the input extends the previous one.

    In a causal model its earlier outputs, keys and values among them, stay as they were.
    """
    run = model.forward
    seen = None
    earlier: dict[Any, list[Any]] = {}
    latest: dict[Any, list[Any]] = {}

    def project(layer: Any, plain: Any, hidden: Any) -> Any:
        known = earlier[layer].pop(0) if earlier.get(layer) else None
        if known is not None and hidden.dim() == 3 and hidden.shape[1] == known.shape[1] + 1:
            result = torch.cat([known, plain(hidden[:, -1:])], 1)
        else:
            result = plain(hidden)
        if seen is not None:
            latest.setdefault(layer, []).append(result.clone() if result.dim() == 3 else None)
        return result

    @functools.wraps(run)
    def forward(tokens: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal seen, earlier, latest
        is_plain = not (args or kwargs or model.training)
        extends = is_plain and seen is not None and torch.equal(tokens[:, :-1], seen)
        earlier = latest if extends else {}
        latest = {}
        seen = tokens.clone() if is_plain else None
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_plain):
            return run(tokens, *args, **kwargs)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(project, layer, layer.forward)
    model.forward = forward
