"""Names a set of parameters by their shapes.

The probe uses it, and so does the harness when it joins a pipeline's stages.
"""

from __future__ import annotations

import hashlib

BY_VALUE = "by value"
"""Stands for the shape of a parameter whose elements are identified by their first values."""


def digest(shapes: list[str]) -> str:
    return hashlib.blake2b("\n".join(sorted(shapes)).encode(), digest_size=6).hexdigest()
