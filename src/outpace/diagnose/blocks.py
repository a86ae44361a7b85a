"""A block of the job's statements with other versions of it, as the probe tries them."""

from collections.abc import Callable

from pydantic import BaseModel


class Code(BaseModel):
    statements: str
    setup: str = ""
    """Imports and definitions that the statements need."""


class Block(BaseModel):
    file: str
    function: str
    first: int
    last: int
    reads: list[str]
    results: list[str]
    """The names whose values later code may read."""
    original: Code
    versions: list[Code]


class Tried(BaseModel):
    """What one version did on the values of a real update."""

    problem: str | None
    """Why it cannot replace the original, if it cannot."""
    saved_seconds: float


TryBlocks = Callable[[list[Block]], list[list[Tried]]]
