"""The settings of a server: those in `servers.yaml` that its own argument parser accepts."""

import functools
import os
import re
from importlib import resources
from typing import Any

import psutil
from pydantic import BaseModel, Field
from ruamel.yaml import YAML

from outpace.experience.catalogue import mechanisms, plain_name
from outpace.job import flags
from outpace.job.facts import Facts
from outpace.job.kinds import Serving
from outpace.job.spec import Setting, Value
from outpace.job.stacks import written

_USERS_UNDER_ARRIVALS = 32


class _Entry(BaseModel, extra="forbid"):
    """One flag of a server. Its values may be the `$names` that `settings` defines."""

    mechanism: str | None = None
    aliases: list[str] = []
    variable: str = ""
    """The environment variable that the server reads in the flag's absence."""
    default: Value | None = None
    values: list[Value]
    """The values to try, the most promising first. A boolean is a bare switch."""
    at_most: Value | None = None
    opposite: str | None = None
    replaces: list[Value | None] | None = None
    """The only current values for which the others are offered."""
    along: list[str] = Field(default=[], alias="with")
    """Words that a change brings along, unless the command has one of `without`."""
    without: list[str] = []
    fewer_with: list[str] = []
    """Flags with which only values below the current one are offered."""
    needs: list[str] = []
    """Flags of which the command must have one."""
    excludes: list[str] = []
    """Flags of which the command may have none."""
    instead_of: str = ""
    """Another setting, which must keep its value for this one to change."""
    has_no_draft: bool = False
    """Whether it is left out once the user offers a draft model, whose setting passes it too."""


class _Server(BaseModel, extra="forbid"):
    command: str
    help: str = "--help"
    flags: dict[str, _Entry] = {}


@functools.cache
def _servers() -> list[_Server]:
    text = resources.files("outpace.job").joinpath("servers.yaml").read_text(encoding="utf-8")
    return [_Server(**fields) for fields in YAML(typ="safe", pure=True).load(text).values()]


def _server_of(facts: Facts) -> _Server:
    command = " ".join(facts.layout.words)
    known = (server for server in _servers() if re.search(server.command, command))
    return next(known, _Server(command=""))


def help_flag(facts: Facts) -> str:
    """Return the flag for which the server lists all of its flags."""
    return _server_of(facts).help


def settings(facts: Facts, usage: str, wanted: Serving) -> dict[str, Setting]:
    """Return the server's settings. `usage` is what it printed for `help_flag`.

    If that lists no flags, every entry in `servers.yaml` is taken.
    """
    cores = all_cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    known: dict[str, Value] = {
        "$all_cores": all_cores,
        "$cores": cores,
        "$half_the_cores": max(cores // 2, 1),
        "$users": _USERS_UNDER_ARRIVALS if wanted.is_scheduled else wanted.concurrency,
        "$draft": wanted.draft_model,
    }
    found: dict[str, Setting] = {}
    for flag, template in _server_of(facts).flags.items():
        entry = _filled(template, known)
        spellings = [flag, *entry.aliases]
        accepted = [word for word in spellings if "--port" not in usage or _lists(usage, word)]
        if not accepted or (setting := _setting(facts, accepted, entry, usage)) is None:
            continue
        if other := found.get(entry.instead_of):
            assert other.current is not None
            setting.when = {entry.instead_of: other.current}
        found[plain_name(flag)] = setting
    return found


def _filled(entry: _Entry, known: dict[str, Value]) -> _Entry:
    """Return the entry with its `$names` filled in. Without a draft model, `$draft` is dropped."""
    draft = str(known["$draft"])

    def filled(value: Any) -> Any:
        return known.get(value, value.replace("$draft", draft)) if isinstance(value, str) else value

    values = [filled(value) for value in entry.values if draft or "$draft" not in str(value)]
    if draft and entry.has_no_draft:
        values = []
    changes = {"values": values, "default": filled(entry.default), "at_most": filled(entry.at_most)}
    return entry.model_copy(update=changes | {"along": list(map(filled, entry.along))})


def _lists(usage: str, flag: str) -> bool:
    """Return whether the help lists the flag. One that is printed as a table may cut it short."""
    cut_short = re.findall(r"(--[\w-]{8,})…", usage)
    return bool(re.search(rf"(?<![\w-]){flag}(?![\w-])", usage)) or any(
        map(flag.startswith, cut_short)
    )


def _choices(usage: str, flag: str) -> list[str]:
    """Return the choices that the help lists after the flag, as `{a,b}`, `[a|b]` or `a,b`."""
    found = re.search(rf"(?<![\w-]){flag} [\[{{]?((?:[\w.-]+[,|])+[\w.-]+)", usage)
    return re.split("[,|]", found[1]) if found else []


def _setting(facts: Facts, accepted: list[str], entry: _Entry, usage: str) -> Setting | None:
    """Return the setting under the spelling that the command uses, or None if it has no value."""

    def has(spellings: list[str]) -> bool:
        return any(map(facts.gives, spellings))

    if not entry.values or has(entry.excludes) or (entry.needs and not has(entry.needs)):
        return None
    flag = next(filter(facts.gives, [*accepted, *entry.aliases]), accepted[0])
    is_switch = isinstance(entry.values[0], bool)
    given = flags.value_of(facts.layout.words, flag)
    if given is None:
        given = facts.layout.variables.get(entry.variable)
    current = entry.default
    if given is not None and given != "-1":  # llama.cpp spells its default as -1
        current = is_switch or written.literal(given)
    most = current if has(entry.fewer_with) else entry.at_most
    choices = _choices(usage, flag)
    values = [
        value
        for value in dict.fromkeys(entry.values)
        if value != current
        and not (isinstance(most, int) and isinstance(value, int) and value > most)
        and not (choices and isinstance(value, str) and value not in choices)
    ]
    if not values or (entry.replaces is not None and current not in entry.replaces):
        return None
    more: dict[str, Any] = {"style": "switch", "opposite": entry.opposite} if is_switch else {}
    if entry.along and not has(entry.without):
        more["adds"] = entry.along
    if entry.mechanism:
        more |= mechanisms()[entry.mechanism].model_dump(include={"level", "slow_start"})
        # The catalogue reads a switch as turning its mechanism on.
        if values != [False]:
            more["mechanism"] = entry.mechanism
    return Setting(**facts.flag(flag, **more), current=current, values=values)
