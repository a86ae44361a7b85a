"""Lets one part of a profile or a report fail without the rest."""

import contextlib
import textwrap
from collections.abc import Iterator

from outpace.debug_log import log
from outpace.redaction import redact


@contextlib.contextmanager
def unless_it_fails(part: str, missing: list[str]) -> Iterator[None]:
    """Run the block. If it raises, add a sentence to `missing` naming the part and the error."""
    try:
        yield
    except Exception as error:
        log.debug("%s failed", part, exc_info=True)
        missing.append(sentence(part, f"Outpace failed with {type(error).__name__}: {error}"))


def sentence(part: str, cause: str) -> str:
    return f"Missing: {part}. {textwrap.shorten(redact(cause), 300).rstrip('.')}."
