"""Reads YAML, JSON and TOML files, and changes one key while leaving every other byte alone."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from tomlkit.exceptions import TOMLKitError

from outpace.nesting import TOO_DEEP, load_yaml, shallow

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_BOM = "\ufeff"
_MOST_CHARACTERS = 1 << 20
_STAND_IN = "outpace_value_goes_here"


def parse(name: str, text: str) -> Any:
    """Raises ValueError for a file that is not well formed, or is past the limits."""
    if len(text) > _MOST_CHARACTERS:
        raise ValueError("it is larger than 1 MiB")
    text = text.removeprefix(_BOM)
    try:
        match PurePath(name).suffix.lower():
            case ".json":
                return shallow(json.loads(text))
            case ".toml":
                return shallow(tomlkit.parse(text).unwrap())
            case _:
                return load_yaml(text, YAML())
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except (YAMLError, TOMLKitError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def leaves(data: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Every scalar, under its dotted key."""
    for key, value in data.items() if isinstance(data, dict) and depth < 8 else ():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.", depth + 1)
        elif not isinstance(value, list):
            yield f"{prefix}{key}", value


def with_value(name: str, text: str, key: str, value: Any) -> str:
    body = text.removeprefix(_BOM)
    bom = text[: len(text) - len(body)]
    data = parse(name, body)
    path = [key] if isinstance(data, dict) and key in data else key.split(".")
    suffix = PurePath(name).suffix.lower()
    if suffix == ".toml":
        changed = tomlkit.dumps(_assigned(tomlkit.parse(body), path, value))
    else:
        changed = _spliced(body, data, path, value, suffix == ".json") or _dumped(body, path, value, suffix == ".json")
    if "\r\n" in body:
        changed = re.sub(r"(?<!\r)\n", "\r\n", changed)
    return bom + changed


def _assigned(data: Any, path: list[str], value: Any) -> Any:
    place = data
    for depth, part in enumerate(path):
        last = depth == len(path) - 1
        if isinstance(place, list) and part.isdigit() and int(part) < len(place):
            step: Any = int(part)
        elif isinstance(place, dict):
            step = part
            if not last and part not in place:
                place[part] = {}
        else:
            raise ValueError(f"{'.'.join(path[:depth]) or 'the file'} holds no keys")
        if last:
            place[step] = value
        place = place[step]
    return data


def _dumped(text: str, path: list[str], value: Any, is_json: bool) -> str:
    if is_json:
        return json.dumps(_assigned(json.loads(text), path, value), indent=2, ensure_ascii=False) + "\n"
    yaml, stream = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.width = True, 4096  # without its quotes, "no" would turn false
    yaml.dump(_assigned(yaml.load(text), path, _STAND_IN), stream)
    return re.sub(f"['\"]?{_STAND_IN}['\"]?", lambda _: _literal(value, False), stream.getvalue())


def _spliced(text: str, data: Any, path: list[str], value: Any, is_json: bool) -> str | None:
    """Edit the text itself, where the key is a plain scalar or is new. Dumping it anew may round its other numbers."""
    try:  # JSON is YAML too, but for the tabs that may indent it
        parent: Node | None = YAML().compose(text.replace("\t", " ") if is_json else text)
    except YAMLError:
        return None
    literal = _literal(value, is_json)
    # What a merge brings in is in the data, and has no node.
    while len(path) > 1 and not (isinstance(data, dict) and path[0] not in map(str, data)):
        parent, data, path = _child(parent, path[0]), data.get(path[0]) if isinstance(data, dict) else None, path[1:]
    node = _child(parent, path[0])
    if isinstance(node, ScalarNode) and (node.value or node.style) and node.style not in ("|", ">"):
        anchor = f"&{node.anchor} " if node.anchor else ""
        if not anchor or _defines(parent, path[0], node):
            return f"{text[: node.start_mark.index]}{anchor}{literal}{text[node.end_mark.index :]}"
    if node is None and isinstance(parent, MappingNode):
        return _inserted(text, parent, [_literal(part, is_json) for part in path], literal)
    return None


def _inserted(text: str, mapping: MappingNode, keys: list[str], literal: str) -> str | None:
    """As the mapping's first entry."""
    inline = f"{': {'.join(keys)}: {literal}{'}' * (len(keys) - 1)}"
    if not mapping.value:
        end = mapping.end_mark.index - 1
        return text[:end] + inline + text[end:] if text[end : end + 1] == "}" else None
    first = mapping.value[0][0].start_mark
    indent = "\n" + text[first.index - first.column : first.index].replace("-", " ")
    if mapping.flow_style:
        entry = f"{inline},{' ' if first.line == mapping.start_mark.line else indent}"
    else:
        entry = "".join(f"{key}:{indent}{'  ' * depth}" for depth, key in enumerate(keys[:-1], 1))
        entry += f"{keys[-1]}: {literal}{indent}"
    return text[: first.index] + entry + text[first.index :]


def _defines(parent: Node | None, name: str, node: Node) -> bool:
    """Whether an anchored value is written at this key. An alias gives the node of its anchor."""
    keys = parent.value if isinstance(parent, MappingNode) else []
    return any(key.value == name and key.start_mark.line == node.start_mark.line for key, _ in keys)


def _child(node: Node | None, part: str) -> Node | None:
    if isinstance(node, MappingNode):
        return next((value for key, value in node.value if key.value == part), None)
    if isinstance(node, SequenceNode) and part.isdigit() and int(part) < len(node.value):
        return node.value[int(part)]  # type: ignore[no-any-return]
    return None


def _literal(value: Any, is_json: bool) -> str:
    """Spelled so that YAML 1.1, which most jobs read, agrees with 1.2."""
    if is_json:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))
    reserved = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    plain = (
        isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./-]*", value, re.ASCII) and value.lower() not in reserved
    )
    quoted = json.dumps(value, ensure_ascii=False)
    return str(value) if plain else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in quoted)
