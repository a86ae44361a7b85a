"""What the user typed to keep parts of the job from changing."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Locks:
    instruction: str | None = None
    """An instruction in plain words."""
    files: Sequence[str] = ()
    settings: Sequence[str] = ()
    topics: Sequence[str] = ()
    settings_only: bool = False
