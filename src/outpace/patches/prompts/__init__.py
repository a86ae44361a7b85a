"""What language models are asked, as templates."""

import re
from typing import Any

import jinja2

from outpace import units
from outpace.redaction import redact


def render(name: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("outpace.patches", "prompts"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"quoted": _quoted, "duration": units.duration, "size": units.size}
    text = templates.get_template(f"{name}.md").render(**values)
    return "\n".join(map(redact, text.encode(errors="replace").decode().split("\n")))


def _quoted(text: str) -> str:
    """In a fence that the text cannot close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text.rstrip()}\n{fence}"
