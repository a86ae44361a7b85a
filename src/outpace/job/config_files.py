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
_PLACEHOLDER = "outpace_value_goes_here"


def parse(name: str, text: str) -> Any:
    """Parse a config file in the format that its name's suffix gives.

    Raises ValueError for a file that is not well formed, too large, or nested too deeply.
    """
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
    """Yield every scalar with its dotted key. Lists are skipped."""
    for key, value in data.items() if isinstance(data, dict) and depth < 8 else ():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.", depth + 1)
        elif not isinstance(value, list):
            yield f"{prefix}{key}", value


def with_value(name: str, text: str, key: str, value: Any) -> str:
    """Return the text of the config file `name` with a dotted key set to `value`."""
    body = text.removeprefix(_BOM)
    bom = text[: len(text) - len(body)]
    data = parse(name, body)
    path = [key] if isinstance(data, dict) and key in data else key.split(".")
    suffix = PurePath(name).suffix.lower()
    if suffix == ".toml":
        changed = tomlkit.dumps(_assigned(tomlkit.parse(body), path, value))
    else:
        is_json = suffix == ".json"
        changed = _spliced(body, data, path, value, is_json) or _dumped(body, path, value, is_json)
    if "\r\n" in body:
        changed = re.sub(r"(?<!\r)\n", "\r\n", changed)
    return bom + changed


def _assigned(data: Any, path: list[str], value: Any) -> Any:
    """Set the value at `path` in place, creating missing mappings, and return `data`."""
    container = data
    for depth, part in enumerate(path):
        last = depth == len(path) - 1
        if isinstance(container, list) and part.isdigit() and int(part) < len(container):
            step: Any = int(part)
        elif isinstance(container, dict):
            step = part
            if not last and part not in container:
                container[part] = {}
        else:
            raise ValueError(f"{'.'.join(path[:depth]) or 'the file'} holds no keys")
        if last:
            container[step] = value
        container = container[step]
    return data


def _dumped(text: str, path: list[str], value: Any, is_json: bool) -> str:
    """Return the file with the value set, by loading it and dumping it again."""
    if is_json:
        data = _assigned(json.loads(text), path, value)
        return json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    yaml = YAML()
    stream = io.StringIO()
    yaml.preserve_quotes = True  # without its quotes, "no" would be read as false
    yaml.width = 4096
    yaml.dump(_assigned(yaml.load(text), path, _PLACEHOLDER), stream)
    return re.sub(
        f"['\"]?{_PLACEHOLDER}['\"]?", lambda _: _literal(value, False), stream.getvalue()
    )


def _spliced(text: str, data: Any, path: list[str], value: Any, is_json: bool) -> str | None:
    """Return the file with the value set by editing its text, or None if that is not possible.

    It is possible where the key is new or holds a plain scalar. It is preferred because dumping the
    file again may round its other numbers.
    """
    try:  # JSON is valid YAML, except for the tabs that may indent it
        parent: Node | None = YAML().compose(text.replace("\t", " ") if is_json else text)
    except YAMLError:
        return None
    literal = _literal(value, is_json)
    # A key that comes from a YAML merge is in the data, but has no node.
    while len(path) > 1 and not (isinstance(data, dict) and path[0] not in map(str, data)):
        parent = _child(parent, path[0])
        data = data.get(path[0]) if isinstance(data, dict) else None
        path = path[1:]
    node = _child(parent, path[0])
    if isinstance(node, ScalarNode) and (node.value or node.style) and node.style not in ("|", ">"):
        anchor = f"&{node.anchor} " if node.anchor else ""
        if not anchor or _defines(parent, path[0], node):
            return f"{text[: node.start_mark.index]}{anchor}{literal}{text[node.end_mark.index :]}"
    if node is None and isinstance(parent, MappingNode):
        return _inserted(text, parent, [_literal(part, is_json) for part in path], literal)
    return None


def _inserted(text: str, mapping: MappingNode, keys: list[str], literal: str) -> str | None:
    """Return the text with a new first entry in `mapping`, or None if it cannot be added."""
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
    """Return whether an anchored value is written at this key, and not merely aliased there.

    The node alone does not tell, since an alias gives the node of its anchor.
    """
    keys = parent.value if isinstance(parent, MappingNode) else []
    return any(key.value == name and key.start_mark.line == node.start_mark.line for key, _ in keys)


def _child(node: Node | None, part: str) -> Node | None:
    if isinstance(node, MappingNode):
        return next((value for key, value in node.value if key.value == part), None)
    if isinstance(node, SequenceNode) and part.isdigit() and int(part) < len(node.value):
        return node.value[int(part)]  # type: ignore[no-any-return]
    return None


def _literal(value: Any, is_json: bool) -> str:
    """Spell a value as JSON, or so that YAML 1.1, which most jobs read, agrees with 1.2."""
    if is_json:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))
    reserved = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    plain = (
        isinstance(value, str)
        and re.fullmatch(r"[A-Za-z_][\w./-]*", value, re.ASCII)
        and value.lower() not in reserved
    )
    quoted = json.dumps(value, ensure_ascii=False)
    return (
        str(value) if plain else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in quoted)
    )
