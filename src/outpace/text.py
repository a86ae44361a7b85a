"""Text that comes from users, jobs and models: how it is decoded, and how it stays text when it is shown."""

import codecs
import re

# Controls but the tab and the line feed, and the marks that make a terminal show a line in another order.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def decoded(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors)


def printable(text: str) -> str:
    """With what a terminal would obey spelled out."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def fenced(text: str, language: str = "") -> str:
    """In a Markdown fence that the text cannot close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
