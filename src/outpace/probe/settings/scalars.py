"""The values of a job's options that can be reported."""

from __future__ import annotations

import enum
import os
from typing import Any


def scalar(value: Any) -> Any:
    """Return the value as a bool, a number or a short string, or None if it is none of these."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    plain = type(value) in (bool, int, float) or (type(value) is str and len(value) < 500)
    return value if plain else None
