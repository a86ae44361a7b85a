"""What a server's command says: its settings, its model and its number formats."""

import itertools
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from outpace.experience.catalogue import mechanisms, plain_name
from outpace.job import flags, layout, shell
from outpace.job.command import Command
from outpace.job.facts import Facts
from outpace.job.spec import Setting
from outpace.job.stacks import written
from outpace.job.variant import Variant

_FORMAT_FLAG = re.compile(r"--(.*dtype|quantization|cache-type-.|precision)|-ct[kv]|-q")
_MODEL_FLAG = re.compile(r"--(model(-path)?|served-model-name|force-model)|serve")


def settings(facts: Facts, usage: str) -> dict[str, Setting]:
    """Return the settings of the server that `servers.yaml` lists and that it accepts.

    `usage` is what the server's `--help` printed. If that lists no flags, every entry in
    `servers.yaml` is taken.
    """
    text = resources.files("outpace.job").joinpath("servers.yaml").read_text(encoding="utf-8")
    words = facts.layout.words
    servers = YAML(typ="safe", pure=True).load(text).values()
    known = [server for server in servers if re.search(server["command"], " ".join(words))]
    entries = known[0]["flags"] if known else {}
    # Help that is printed as a table may truncate a long flag.
    accepted = {
        flag: entry
        for flag, entry in entries.items()
        if flag[:18] in usage or "--port" not in usage
    }
    return dict(
        found for flag, entry in accepted.items() for found in _setting(facts, words, flag, entry)
    )


def _setting(
    facts: Facts, words: list[str], flag: str, entry: dict[str, Any]
) -> Iterator[tuple[str, Setting]]:
    is_switch = isinstance(entry["values"][0], bool)
    given = flags.value_of(words, flag)
    current = entry.get("default") if given is None else is_switch or written.literal(given)
    values = [value for value in entry["values"] if value != current]
    if values and current in entry.get("replaces", [current]):
        more: dict[str, Any] = (
            {"style": "switch", "opposite": entry.get("opposite")} if is_switch else {}
        )
        along = entry.get("with")
        if along and not any(word.startswith(along[0][:5]) for word in words):
            more["adds"] = along
        mechanism = mechanisms()[entry["mechanism"]]
        more |= mechanism.model_dump(include={"level", "slow_start"})
        # The catalogue reads a switch as turning its mechanism on.
        if values != [False]:
            more["mechanism"] = entry["mechanism"]
        yield plain_name(flag), Setting(**facts.flag(flag, **more), current=current, values=values)


def model_names(command: Command) -> list[str]:
    """Return the words of the command that name a model."""
    words = [
        part
        for word in command.words
        for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    return [
        name
        for flag, name in itertools.pairwise(words)
        if _MODEL_FLAG.fullmatch(flag) and name[:1] != "-"
    ]


def may_be_a_model(name: str) -> bool:
    """Return whether transformers might load `name`: a model folder, or a name on the Hub."""
    return Path(name, "config.json").is_file() or bool(
        re.fullmatch(r"\w[\w.-]*/[\w.-]+|(distil)?gpt2[\w-]*", name)
    )


def formats(project: Path, variant: Variant) -> list[str]:
    """Return each flag that sets a number format, with its value, unless that is `auto`."""
    script = layout.wrapped_script(project, variant.command)
    changed = variant.files.get(script or "")
    text = (
        changed.decode(errors="replace")
        if changed
        else layout.script_text(project, variant.command)
    )
    words = [*shell.loose_words(text), *variant.command.words]
    named = {
        word.partition("=")[0]
        for word in words
        if _FORMAT_FLAG.fullmatch(word.partition("=")[0].replace("_", "-"))
    }
    found = [f"{flag} {flags.value_of(words, flag)}" for flag in sorted(named)]
    return [entry for entry in found if not entry.endswith(" auto")]
