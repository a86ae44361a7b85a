"""Named tasks in a TOML file: those of pixi, Poe the Poet, PDM and Hatch."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from outpace.job.wrappers import bash
from outpace.job.wrappers.traced import Call, Sources, Text, Word, aligned, plain, span_of, used_at

# For each runner: its files, and the patterns of the tables that hold its tasks.
_TABLES = {
    "pixi": (
        ("pixi.toml", "pyproject.toml"),
        r"(tool\.pixi\.)?(feature\.[^.]+\.)?(target\.[^.]+\.)?tasks",
    ),
    "poe": (("pyproject.toml", "poe_tasks.toml"), r"(tool\.poe\.)?tasks"),
    "pdm": (("pyproject.toml",), r"tool\.pdm\.scripts"),
    "hatch": (("hatch.toml", "pyproject.toml"), r"(tool\.hatch\.)?envs\.[^.]+\.scripts"),
}
_VARIABLES = re.compile(r"(tool\.pixi\.)?activation\.env|tool\.poe\.env|tool\.pdm\.scripts\._\.env")
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")


def calls(call: Call, sources: Sources) -> list[Call] | None:
    """Return the calls that a task runner starts, or None if the call is not to one."""
    files, pattern = _TABLES.get("".join(call.launchers[-1:]), ((), ""))
    for name in filter(None, (sources.find(file, call.folders) for file in files)):
        try:
            tables = dict(_tables(tomllib.loads(sources.text(name).removeprefix("\ufeff")), ""))
        except (ValueError, RecursionError):  # its runner will say what is wrong with it
            continue
        tasks = {
            k: task
            for path, table in tables.items()
            if re.fullmatch(pattern, path)
            for k, task in table.items()
        }
        text = sources.traced(name)
        variables = dict(call.variables)
        for path in filter(_VARIABLES.fullmatch, tables):
            variables |= _variables(tables[path], text, plain(text).find(path))
        call = replace(call, variables=variables)
        if call.plain[0] in tasks:
            return _run(call.plain[0], tasks, text, call.inside(name), sources)
        if files[0] == "pixi.toml" and any(map(_VARIABLES.fullmatch, tables)):
            return [replace(call.inside(name), launchers=())]
    return None


def _run(name: str, tasks: dict[str, Any], text: Text, call: Call, sources: Sources) -> list[Call]:
    """Return the calls of the tasks that a task depends on, and then its own.

    Further arguments go to the last of its own calls.
    """
    task = tasks[name] if isinstance(tasks[name], dict) else {"cmd": tasks[name]}
    key = re.search(
        rf"""(?m)^\s*["']?{re.escape(name)}["']?\s*[=.]|^\s*\[.*\.["']?{re.escape(name)}\b""",
        plain(text),
    )
    start = key.end() if key else 0
    others = {other: value for other, value in tasks.items() if other != name}
    needed = (
        task.get("depends-on")
        or task.get("depends_on")
        or task.get("sequence")
        or task.get("composite")
        or []
    )
    bare = replace(call, words=call.words[:1])
    found = [
        c
        for n in needed
        if isinstance(n, str) and n in others
        for c in _run(n, others, text, bare, sources)
    ]
    folders = tuple(folder / str(task.get("cwd", ".")) for folder in call.folders)
    call = replace(
        call,
        variables={**call.variables, **_variables(task.get("env"), text, start)},
        folders=folders,
    )
    command = task.get("cmd") or task.get("shell") or ""
    if isinstance(command, list):
        words = _elements(command, text, start)
        own = [
            replace(call, words=(*words, replace(words[-1], text=(), is_end=True)), launchers=())
        ]
    else:
        script = _filled(_string(str(command), text, start), task, text, start, call)
        own = bash.run(script, call, sources, [])
    if own and "args" not in task:
        own[-1] = replace(own[-1], words=(*own[-1].words, *call.words[1:]))
    return found + own


def _filled(command: Text, task: dict[str, Any], text: Text, start: int, call: Call) -> Text:
    """Return the command with each `{{ name }}` replaced by pixi's argument or its default."""
    values: dict[str, Text] = {}
    for number, argument in enumerate(task.get("args") or [], 1):
        entry = argument if isinstance(argument, dict) else {"arg": argument}
        name = str(entry.get("arg"))
        default = _string(str(entry.get("default", "")), text, plain(text).find(f'"{name}"', start))
        values[name] = call.given[number].text if number < len(call.given) else default
    for found in reversed(list(_PLACEHOLDER.finditer(plain(command)))):
        value = used_at(values.get(found[1], ()), span_of(command[found.start() : found.end()]))
        command = command[: found.start()] + value + command[found.end() :]
    return command


def _elements(values: list[Any], text: Text, start: int) -> list[Word]:
    words = []
    for value in values:
        found = _string(str(value), text, start)
        span = span_of(found)
        start = span.end + 1 if span else start
        ends = (span._replace(start=span.start - 1, end=start, syntax="element"),) if span else ()
        words.append(Word(found, ends))
    return words


def _variables(table: Any, text: Text, start: int) -> dict[str, Text]:
    names = table if isinstance(table, dict) else {}
    return {
        name: _string(str(value), text, plain(text).find(name, max(start, 0)))
        for name, value in names.items()
    }


def _string(value: str, text: Text, start: int) -> Text:
    """Return a string's value with its location: the first equal literal after `start`."""
    strings = re.compile(
        r'"""(?:\\.|[^\\])*?"""|\'\'\'.*?\'\'\'|"(?:\\.|[^"\\\n])*"|\'[^\'\n]*\'|#[^\n]*', re.S
    )
    letters = plain(text)
    line = letters.rfind("\n", 0, max(start, 0)) + 1
    for found in strings.finditer(letters, line):
        if found.start() >= start and _read(found[0]) == value:
            quote_length = 3 if found[0][:3] in ('"""', "'''") else 1
            return aligned(value, text[found.start() + quote_length : found.end()])
    return aligned(value, ())


def _read(literal: str) -> str | None:
    try:
        return str(tomllib.loads(f"value = {literal}")["value"])
    except ValueError:
        return None


def _tables(table: dict[str, Any], path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    yield path, table
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _tables(value, f"{path}.{key}" if path else key)
