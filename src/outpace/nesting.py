"""Limits on the shape of YAML, JSON and TOML, so a small file cannot take much time or memory."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

_MOST_DEPTH = 64
_MOST_REPEATED = 100_000
TOO_DEEP = f"it is nested more than {_MOST_DEPTH} deep"


def load_yaml(text: str | bytes, loader: YAML | None = None) -> Any:
    """Load a YAML document.

    Raises ValueError, before anything is built, if it is nested too deeply or its aliases are
    recursive or expand to too many values.
    """
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    values = 0
    repeated = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor or ""] = values - before
        elif isinstance(event, AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ValueError(f"the alias *{event.anchor} lies inside what it stands for")
            values = values + sizes.get(event.anchor, 1)
            repeated = repeated + sizes.get(event.anchor, 1)
        elif isinstance(event, ScalarEvent):
            values += 1
        if len(opened) > _MOST_DEPTH:
            raise ValueError(TOO_DEEP)
        if repeated > _MOST_REPEATED:
            raise ValueError(f"its aliases stand for more than {_MOST_REPEATED:,} values")
    return shallow((loader or YAML(typ="safe", pure=True)).load(text))


def shallow(data: Any) -> Any:
    """Return `data` unchanged, or raise ValueError if it is nested too deeply."""
    level = [data]
    for _ in range(_MOST_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return data
        level = [
            value
            for container in containers
            for value in (container.values() if isinstance(container, dict) else container)
        ]
    raise ValueError(TOO_DEEP)
