"""Options of Hydra.

The job reports its composed config, and an override on the command changes any key of it.
"""

from collections.abc import Iterator

from outpace.job.facts import Facts, Option
from outpace.job.stacks import configs, lightning


def options(facts: Facts) -> Iterator[Option]:
    composed = facts.description.frameworks.get("hydra", {})
    for key, value in composed.items():
        # A key that refers to another changes with that one.
        if (name := configs.name_of(key)) and not str(value).startswith("${"):
            flag = next((flag for flag in (f"++{key}", f"+{key}") if facts.gives(flag)), key)
            is_lightning = "lightning" in str(composed.get(key.rpartition(".")[0] + "._target_"))
            name, value = lightning.translated(name, value) if is_lightning else (name, value)
            yield Option(name, value, facts.flag(flag, style="equals"))
