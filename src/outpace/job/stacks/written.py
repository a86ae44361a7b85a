"""The options that the command itself spells out.

This covers any other parser, and jobs that cannot run here.
"""

import re
from collections.abc import Iterator
from typing import Any

from outpace.experience.catalogue import plain_name
from outpace.job.facts import Facts, Option


def options(facts: Facts) -> Iterator[Option]:
    parsed = {flag for option in facts.description.options for flag in option.flags}
    words = facts.description.arguments[1:] or facts.layout.arguments
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        flag, equals, value = word.partition("=")
        if flag in parsed or not re.fullmatch(r"(--|\+*)[A-Za-z][\w.-]*", flag):
            continue
        if equals:
            yield Option(plain_name(flag), literal(value), facts.flag(flag, style="equals"))
        elif flag.startswith("--") and following.startswith("--"):
            yield Option(plain_name(flag), True, facts.flag(flag, style="switch"))
        elif flag.startswith("--"):
            yield Option(plain_name(flag), literal(following), facts.flag(flag))


def literal(text: str) -> Any:
    """Return a command-line value as a boolean or an integer if it is one, and else unchanged."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else text
