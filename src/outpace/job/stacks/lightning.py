"""Options of LightningCLI.

The job reports its parsed config, and a flag after its config files overrides them.
"""

from collections.abc import Iterator
from typing import Any

from outpace.job.facts import Facts, Option
from outpace.job.stacks import configs


def options(facts: Facts) -> Iterator[Option]:
    known = facts.description.frameworks
    for key, value in (known.get("lightning") or known.get("pytorch_lightning") or {}).items():
        if name := configs.name_of(key):
            name, value = translated(name, value) if key.startswith("trainer.") else (name, value)
            file = next(
                (file for file, keys in reversed(facts.configs.items()) if key in keys), None
            )
            if file and not facts.gives(f"--{key}"):
                yield Option(name, value, {"file": file, "key": key})
            else:
                yield Option(name, value, facts.flag(f"--{key}", style="equals"))


def translated(name: str, value: Any) -> tuple[str, Any]:
    """Return an argument of Lightning's Trainer as the catalogue names and spells it."""
    if name == "precision" and value in (None, 32, "32"):
        return name, "32-true"
    return ("cudnn_benchmark", bool(value)) if name == "benchmark" else (name, value)
