"""Options of scripts in nanoGPT's style, where `--name=value` overrides a global."""

import re
from collections.abc import Iterator

from outpace.job.facts import Facts, Option


def options(facts: Facts) -> Iterator[Option]:
    if not facts.description.options and re.search(r"globals\(\)", facts.source_text):
        for name, value in facts.description.constants.items():
            # Only a global that is assigned at the top level is a setting. Others, such as
            # `device_type`, are derived.
            if re.search(rf"^{re.escape(name)}\s*=", facts.source_text, re.MULTILINE):
                yield Option(name.lower(), value, facts.flag(f"--{name}", style="equals"))
