"""Makes a model leave out the padding of each batch."""

import functools
import inspect
from typing import Any

from outpace.patches.inference.helpers.by_length import run_by_length


@functools.cache
def skip_padding(model: Any) -> None:
    """Make the model sort each batch by length, and run its parts without their padding."""
    run = model.forward
    names = list(inspect.signature(type(model).forward).parameters)[1:]

    @functools.wraps(run)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return run_by_length(model, run, [{**dict(zip(names, args)), **kwargs}])[0]

    model.forward = forward
