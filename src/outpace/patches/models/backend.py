"""What every way of reaching a model gives."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from outpace.job.patch import Texts


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int = 0
    """Zero where the back end does not say."""
    dollars: float | None = None
    files: Texts = field(default_factory=dict)
    """Those that an agent edited."""


class Failure(Exception):
    """`too_long` goes away with a shorter prompt, `lasting` only if the user acts, and the others maybe by waiting."""

    def __init__(
        self,
        kind: Literal["passing", "slow", "unreachable", "too_long", "lasting"],
        detail: str,
        wait_seconds: float = 0.0,
    ) -> None:
        super().__init__(detail)
        self.kind, self.wait_seconds = kind, wait_seconds


class Backend(Protocol):
    edits_files: bool

    def ask(self, prompt: str, files: Texts, most_tokens: int, seconds: float) -> Answer:
        """Raises Failure."""
