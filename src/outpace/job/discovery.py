"""Turns what is known about a job into the settings and locks of its `outpace.yaml`."""

import functools
import os
import platform
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

from ruamel.yaml import YAML

from outpace.job import outputs
from outpace.job.facts import Description, Facts, Option
from outpace.job.spec import Job, Locked, Setting, Value
from outpace.job.stacks import STACKS

_Found = Iterator[tuple[str, Setting]]
_MOST_EDITABLE = 20


@functools.cache
def _known() -> dict[str, Any]:
    text = resources.files("outpace.job").joinpath("known_settings.yaml").read_text()
    return dict(YAML(typ="safe", pure=True).load(text))


def discover(facts: Facts) -> Job:
    options: dict[str, Option] = {}
    for stack in STACKS:
        for option in stack(facts):
            options.setdefault(option.name, option)
    found = [option for option in options.values() if option.passed]
    seen = facts.description
    settings = dict([*_batching(found, seen), *_switches(found, seen), *_choices(found, seen)])
    sources = sorted({*seen.sources, *facts.layout.files(facts.layout.words, (".py",))})
    return Job(
        command=facts.layout.command.text(),
        settings=settings | dict(_environment(facts)),
        editable=sources[:_MOST_EDITABLE],
        locked=_locked(found, facts),
        outputs=outputs.outside_folders(facts),
        resume="--init_from=resume" if options.get("init_from", Option("", None, {})).value == "scratch" else "",
    )


def _matching(options: list[Option], names: str) -> list[Option]:
    return [option for option in options if re.fullmatch(names, option.name)]


def _applies(entry: dict[str, Any], seen: Description) -> bool:
    kind = None if seen.device is None else "cpu" if seen.device == "cpu" else "accelerator"
    return entry.get("devices", kind) == kind and seen.ranks >= entry.get("ranks", 1)


def _setting(option: Option, values: list[Value], entry: dict[str, Any]) -> tuple[str, Setting]:
    extras = {key: entry[key] for key in ("level", "slow_start", "balances") if key in entry}
    return option.name, Setting(**option.passed, current=option.value, values=values, **extras)


def _batching(options: list[Option], seen: Description) -> _Found:
    """Offer other splits of the global batch. What the first update showed tells which option is which."""
    counted = [option for option in options if type(option.value) is int and option.value > 0]
    micros, accumulations = (_matching(counted, _known()[role]) for role in ("micro_batch", "accumulation"))
    accumulation = next(iter(accumulations), None)
    if seen.samples and seen.micro_batches:
        rows, calls = seen.samples // seen.micro_batches, seen.micro_batches
        # Packing hides the rows, and a model called twice a batch doubles the calls.
        whole = [o for o in micros if calls > 1 and o.value in (seen.samples, seen.samples * seen.ranks)]
        micros = [o for o in micros if o.value == rows] or [o for o in micros if o not in whole]
    else:
        calls = accumulation.value if accumulation else 1
    micro = max(micros, key=lambda option: len(option.name), default=None)
    shares = [share for share in range(1, calls) if calls % share == 0][:3]
    if micro and accumulation:
        shares = [share for share in shares if accumulation.value * share % calls == 0]
        sizes: list[Value] = [micro.value * calls // share for share in shares]
        if not sizes and micro.value % 2 == 0:
            sizes = [micro.value // 2]
        if sizes:
            yield _setting(micro, sizes, {})
            yield _setting(accumulation, [], {"balances": micro.name})
    elif micro and shares:
        yield _setting(micro, [micro.value * calls // share for share in shares], {})
    elif accumulation and shares and seen.samples:
        yield _setting(accumulation, list(shares), {})


def _switches(options: list[Option], seen: Description) -> _Found:
    for entry in _known()["switches"]:
        for option in _matching(options, rf"((no|disable)_)?({entry['names']})"):
            wanted = entry["faster"] != option.name.startswith(("no_", "disable_"))
            value = _spelled_like(option.value, wanted)
            if _applies(entry, seen) and value is not None and value != option.value:
                yield _setting(option, [value], entry)


def _spelled_like(current: Any, wanted: bool) -> Value | None:
    if isinstance(current, bool):
        return wanted
    if isinstance(current, int) and current in (0, 1):
        return int(wanted)
    return next((pair[wanted] for pair in (("false", "true"), ("False", "True")) if current in pair), None)


def _choices(options: list[Option], seen: Description) -> _Found:
    for entry in _known()["choices"]:
        for option in _matching(options, entry["names"]):
            values = [value for value in entry["values"] if not option.choices or value in option.choices]
            if _applies(entry, seen) and option.value in entry["replaces"] and values:
                yield _setting(option, values, entry)


def _environment(facts: Facts) -> _Found:
    seen, statement = facts.description, facts.layout.statement

    def unset(name: str) -> bool:
        in_script = statement is not None and f"{name}=" in statement.script
        return not (in_script or name in os.environ or name in facts.layout.command.environment)

    for name, entry in _known()["environment"].items():
        if _applies(entry, seen) and unset(entry["env"]) and entry["libc"] == platform.libc_ver()[0]:
            yield name, Setting(env=entry["env"], values=entry["values"])
    if seen.device == "cpu" and unset("OMP_NUM_THREADS"):
        share = max(1, seen.cores // seen.ranks)
        counts: list[Value] = [n for n in dict.fromkeys([share, max(1, share // 2)]) if n != seen.threads]
        if counts:
            yield "threads", Setting(env="OMP_NUM_THREADS", current=seen.threads, values=counts)


def _locked(options: list[Option], facts: Facts) -> Locked:
    def spelling(option: Option) -> str | None:
        flag, key = option.passed.get("flag"), option.passed.get("key")
        if flag:
            return str(flag) if facts.gives(flag) or len(options) < 40 else None
        return str(key) if key in facts.configs.get(option.passed.get("file", ""), {}) else None

    lists = {
        what: [name for name in map(spelling, _matching(options, names)) if name]
        for what, names in _known()["locked"].items()
    }
    samples = facts.description.samples
    return Locked(**lists, global_batch=samples * facts.description.ranks if samples else None)
