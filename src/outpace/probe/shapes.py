"""Names a set of parameters by their shapes, for the probe and for the harness that joins a pipeline's stages."""

from __future__ import annotations

import hashlib


def digest(shapes: list[str]) -> str:
    return hashlib.blake2b("\n".join(sorted(shapes)).encode(), digest_size=6).hexdigest()
