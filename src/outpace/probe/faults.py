"""Tells the probe's own errors from the job's."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import Any

from . import channel, locations


def guarded(config: dict[str, Any], hook: Callable[..., Any]) -> Any:
    """Wrap a hook so that its errors are reported as the probe's faults, not the job's."""

    @locations.mark_hook
    def call(*args: Any) -> Any:
        try:
            return hook(*args)
        except Exception as error:
            # These are the job's: a CUDA error surfaces at any later wait for the device.
            if "memory" in str(error).lower() or "CUDA error" in str(error):
                raise
            channel.note(config, "fault", traceback.format_exc(limit=-2))
            os._exit(1)

    return call
