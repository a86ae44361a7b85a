"""Uses the KV cache of a transformers model in a loop that does not pass it on."""

import functools
import inspect
from typing import Any

import torch


@functools.cache
def reuse_past_keys_and_values(model: Any) -> None:
    """Make the model compute only the last token where its input extends the previous one.

    Such a call returns outputs for the last position alone.
    """
    run = model.forward
    takes = inspect.signature(type(model).forward).parameters
    name = "cache" if "cache" in takes else "past_key_values"
    seen = None
    past = None

    @functools.wraps(run)
    def forward(input_ids: Any, **kwargs: Any) -> Any:
        nonlocal seen, past
        if kwargs.keys() - {"attention_mask", "use_cache", "logits_to_keep"}:
            return run(input_ids, **kwargs)
        extends = seen is not None and torch.equal(input_ids[:, :-1], seen)
        seen = input_ids.clone()
        kwargs.update({"use_cache": True, name: past if extends else None})
        with torch.no_grad():
            output = run(input_ids[:, -1:] if extends else input_ids, **kwargs)
        past = output.get("cache", output.get("past_key_values"))
        return output

    model.forward = forward
