"""A server's answer to one request."""

import json
from typing import Literal

from outpace.verify.evidence import Record


class Token(Record):
    text: str
    logprob: float
    rivals: dict[str, float] = {}
    """The log-probabilities of the most likely tokens at this position."""
    is_scored: bool = True
    """False for text that came without log-probabilities, as llama.cpp's drafted tokens do."""


class Part(Record):
    """The reasoning or the content of a reply, or the name or the arguments of one tool call."""

    kind: Literal["reasoning", "content", "tool", "arguments"]
    text: str

    @property
    def meaning(self) -> tuple[str, str]:
        """Its kind and text, without the spacing that differs between a stream and one message."""
        if self.kind == "arguments":
            try:
                return self.kind, json.dumps(json.loads(self.text))
            except (ValueError, RecursionError):
                return self.kind, self.text  # a call may be cut off at the limit of tokens
        return self.kind, self.text.strip()


class Answer(Record):
    request: int
    """The request's index in the file, from 0."""
    text: str = ""
    """All that the reply says, reasoning and tool calls included."""
    parts: list[Part] | None = None
    """The parts of a reply that has more than content, and else none. None if not recorded."""
    finish: str = ""
    tokens: list[Token] = []
    """The answer's tokens. Empty unless the server gave log-probabilities.

    They may spell more than `text`, such as the tags around reasoning and the JSON around a call.
    """
    token_count: int = 0
    first_seconds: float = 0.0
    seconds: float = 0.0

    @property
    def all_parts(self) -> list[Part]:
        return self.parts or [Part(kind="content", text=self.text)]

    def says_the_same_as(self, other: "Answer") -> bool:
        if self.parts is None or other.parts is None or not (self.parts or other.parts):
            return self.text == other.text
        return [part.meaning for part in self.all_parts] == [
            part.meaning for part in other.all_parts
        ]
