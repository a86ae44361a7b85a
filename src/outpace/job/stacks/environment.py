"""Variables that a script reads with a default: `os.environ.get("BATCH_SIZE", 8)`."""

import re
from collections.abc import Iterator

from outpace.job.facts import Facts, Option
from outpace.job.stacks.written import literal

_READ = re.compile(
    r"""(?:environ\.get|getenv)\(\s*["']([A-Za-z_]\w*)["']\s*,\s*["']?([\w.-]+)["']?\s*\)"""
)


def options(facts: Facts) -> Iterator[Option]:
    environment = facts.layout.variables | facts.description.variables
    for name, default in _READ.findall(facts.source_text):
        text = environment.get(name, default)
        value = literal(text)
        # A word such as "false" is compared as text, so it is changed as text.
        yield Option(name.lower(), text if isinstance(value, bool) else value, {"env": name})
