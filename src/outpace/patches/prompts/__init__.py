"""The prompts for language models, as templates."""

from typing import Any

import jinja2

from outpace import units
from outpace.redaction import redact
from outpace.text import fenced


def render(name: str, **values: Any) -> str:
    """Return the named template, filled with the values and with secrets redacted."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("outpace.patches", "prompts"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"quoted": fenced, "duration": units.duration, "size": units.size}
    text = templates.get_template(f"{name}.md").render(**values)
    return "\n".join(map(redact, text.encode(errors="replace").decode().split("\n")))
