"""The interface of a model's back end: an API or a coding agent."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from outpace.job.patch import Texts


@dataclass(frozen=True)
class ModelAnswer:
    text: str
    tokens: int = 0
    """The tokens that the request used, or zero where the back end does not say."""
    dollars: float | None = None
    files: Texts = field(default_factory=dict)
    """The files that an agent edited, with their new text."""


class Failure(Exception):
    """A request to a model failed.

    The kind `too_long` goes away with a shorter prompt, and `lasting` only if the user acts. The
    others may go away by waiting.
    """

    def __init__(
        self,
        kind: Literal["passing", "slow", "unreachable", "too_long", "lasting"],
        detail: str,
        wait_seconds: float = 0.0,
    ) -> None:
        super().__init__(detail)
        self.kind = kind
        self.wait_seconds = wait_seconds

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later."""
        return self.kind not in ("lasting", "too_long")


class Backend(Protocol):
    edits_files: bool

    def ask(self, prompt: str, files: Texts, most_tokens: int, seconds: float) -> ModelAnswer:
        """Send one request and return its answer. Raises Failure."""
