"""Keys of the YAML, JSON and TOML files that the job is given."""

import re
from collections.abc import Iterator

from outpace.experience.catalogue import plain_name
from outpace.job.facts import Facts, Option

_NOT_TRAINING = re.compile(r"(^|\.)(eval|evaluation|val|valid|validation|test)(_\w+)?\.")


def options(facts: Facts) -> Iterator[Option]:
    for file, keys in facts.configs.items():
        for key, value in keys.items():
            if name := name_of(key):
                yield Option(name, _plain(value), {"file": file, "key": key})


def name_of(key: str) -> str | None:
    """Return the option name of a dotted key, or None if the key is not about training."""
    name = plain_name(key)
    if name in ("enable", "enabled") and "." in key:  # compile.enable
        name = plain_name(key.rpartition(".")[0])
    return None if _NOT_TRAINING.search(key) else name


def _plain(value: object) -> object:
    """Return a scalar as its built-in type, or None for any other value.

    Round-trip YAML gives subclasses that remember their spelling.
    """
    if type(value).__name__ == "ScalarBoolean":
        return bool(value)
    return next((kind(value) for kind in (bool, int, float, str) if isinstance(value, kind)), None)
