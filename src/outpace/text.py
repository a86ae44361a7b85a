"""Decodes text from users, jobs and models, and escapes it for display."""

import re

import webencodings

# Control characters except the tab and the line feed, and the bidirectional marks that make a
# terminal reorder a line.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def decoded(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or the encoding that a byte-order mark names.

    PowerShell's `>`, for example, writes UTF-16.
    """
    text: str = webencodings.decode(content, webencodings.UTF8, errors)[0]
    return text


def printable(text: str) -> str:
    """Escape the characters that a terminal would interpret."""
    return _UNPRINTABLE.sub(
        lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n")
    )


def fenced(text: str, language: str = "") -> str:
    """Wrap `text` in a Markdown code fence that the text itself cannot close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, 1 + longest_run)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
