"""Limits on the shape of YAML, JSON and TOML, so that a small file cannot take much time or memory."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

_MOST_DEPTH, _MOST_REPEATED = 64, 100_000
TOO_DEEP = f"it is nested more than {_MOST_DEPTH} deep"


def load_yaml(text: str | bytes, loader: YAML | None = None) -> Any:
    """Raises ValueError past the limits, before anything is built."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    values = repeated = 0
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
            values, repeated = values + sizes.get(event.anchor, 1), repeated + sizes.get(event.anchor, 1)
        elif isinstance(event, ScalarEvent):
            values += 1
        if len(opened) > _MOST_DEPTH:
            raise ValueError(TOO_DEEP)
        if repeated > _MOST_REPEATED:
            raise ValueError(f"its aliases stand for more than {_MOST_REPEATED:,} values")
    return shallow((loader or YAML(typ="safe", pure=True)).load(text))


def shallow(data: Any) -> Any:
    """`data` itself. Raises ValueError if it is nested too deeply."""
    level = [data]
    for _ in range(_MOST_DEPTH + 1):
        holders = [value for value in level if isinstance(value, dict | list)]
        if not holders:
            return data
        level = [value for holder in holders for value in (holder.values() if isinstance(holder, dict) else holder)]
    raise ValueError(TOO_DEEP)
