"""Decides whether each change of a variant reached the job and ran, from what the probe saw."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from outpace.job import config_files, flags
from outpace.job.spec import Setting, Value
from outpace.job.variant import Intent
from outpace.verify.received import Received, Scalar

Answer = Mapping[str, Any]
"""One rank's answer to `question`."""
Arguments = list[str]
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")


def question(intent: Intent) -> dict[str, list[str]]:
    """Return the fields of the probe's order `received`."""
    settings = intent.settings.values()
    return {
        "flags": [setting.flag for setting in settings if setting.flag],
        "variables": [setting.env for setting in settings if setting.env],
        "files": sorted({setting.file for setting in settings if setting.key and setting.file}),
    }


def received(intent: Intent, answers: Sequence[Answer], started: list[Arguments]) -> Received:
    """`started` holds the arguments of each Python process of the launch, the launchers among them."""
    missed = {
        name: answer
        for name, setting, value in _changed(intent)
        for answer in answers
        if not _is_given(setting, value, answer, started)
    }
    return Received(
        held={name: _held(setting, missed.get(name, answers[0])) for name, setting in intent.settings.items()},
        absent=list(missed),
        other_arguments=_other_arguments(intent, answers[0]["arguments"][-1]),
        compiled=(sum(answer["compiled"][0] for answer in answers), sum(answer["compiled"][1] for answer in answers)),
    )


def without_effect(intent: Intent, baseline: Received, candidate: Received) -> dict[str, str]:
    """Return a sentence for each change that did not reach the job or did not run, by its name in a choice."""
    found = {name: f"no line that {name} changes was run before the timing ended" for name in candidate.not_run}
    for name, setting, value in _changed(intent):
        if why := _why_not_reached(name, setting, value, baseline, candidate):
            found[name] = f"{name}={value} did not reach the job: {why}"
    for name, is_first in intent.compiling.items():
        # A library may have compiled something in the baseline too.
        if not candidate.compiled[0] or (is_first and candidate.compiled == baseline.compiled):
            found.setdefault(name, f"{name} compiled no graph")
    return found


def stopped_before_the_job(intent: Intent, started: list[Arguments]) -> dict[str, str]:
    """The same for a launch that failed: the flags that no Python process but a wrapper was given."""
    jobs = [words for words in started if PurePath(words[0]).name not in intent.wrappers]
    changes = list(_changed(intent))
    others = len(changes) < len(intent.choice) or any(not s.flag or s.launcher for _, s, _ in changes)
    if others and not jobs:  # another change may have stopped the launcher
        return {}
    return {
        name: f"{name}={value} did not reach the job: the launch failed, and no process of the job had been given it"
        for name, setting, value in changes
        if setting.flag and not setting.launcher
        if not any(flags.is_set(words, setting, value) or str(value) in words for words in jobs)
    }


def _changed(intent: Intent) -> Iterator[tuple[str, Setting, Value]]:
    for name, value in intent.choice.items():
        if (setting := intent.settings.get(name)) and value != setting.current and name not in intent.unseen:
            yield name, setting, value


def _why_not_reached(name: str, setting: Setting, value: Value, baseline: Received, candidate: Received) -> str | None:
    """A job may convert a value or derive another from it, so what it holds is compared with the baseline's."""
    before, now = baseline.held.get(name), candidate.held.get(name, [])
    if before is not None and now != before:
        return None
    translated = _is_translated(setting, value, baseline.other_arguments, candidate.other_arguments)
    if name in candidate.absent:
        place = "arguments" if setting.flag else "environment" if setting.env else f"copy of {setting.file}"
        return None if translated else f"it is not in the job's {place}"
    # Without a parser that took it, an option of the same name may be another one.
    if before and before[0] is not None and not setting.env and not translated:
        return f"the job replaces it with {before[0]}"
    if before and setting.current is not None and setting.current in before[1:] and not setting.launcher:
        return f"the job replaces it with {setting.current}"
    return None


def _is_translated(setting: Setting, value: Value, before: Arguments, now: Arguments) -> bool:
    """Return whether a wrapper passed it on under another name."""
    if now.count(str(value)) > before.count(str(value)):
        return True
    is_switch = isinstance(value, bool) or setting.env is not None
    return is_switch and [word for word in now if word[:1] == "-"] != [word for word in before if word[:1] == "-"]


def _held(setting: Setting, answer: Answer) -> list[Scalar]:
    """Return first what a parser or the environment has, or None, and then what else has the same name."""
    if setting.env:
        return [answer["variables"][setting.env]]
    spelling = setting.spelling.lstrip("-+").replace("-", "_")
    parsed = [] if setting.launcher else [v for v in answer["parsed"].get(setting.flag, []) if v is not None]
    return [*(parsed or [None]), *(found[spelling] for found in answer["frameworks"] if spelling in found)]


def _is_given(setting: Setting, value: Value, answer: Answer, started: list[Arguments]) -> bool:
    if setting.env:
        return bool(answer["variables"][setting.env] == str(value))
    if setting.key and setting.file:
        with contextlib.suppress(ValueError):  # the job may have removed its config, or be writing it
            keys = dict(config_files.leaves(config_files.parse(setting.file, answer["files"][setting.file] or "")))
            return bool(keys.get(setting.key, value) == value)
        return True
    if setting.launcher:  # one that is not written in Python shows nothing
        launchers = [words for words in started if PurePath(words[0]).name in _LAUNCHERS]
        return not launchers or any(flags.is_set(words, setting, value, launcher=True) for words in launchers)
    return any(flags.is_set(words, setting, value) for words in answer["arguments"])


def _other_arguments(intent: Intent, arguments: Arguments) -> Arguments:
    """Any other value could be a secret, or a time of day."""
    settings = intent.settings.values()
    known = {str(word).replace("_", "-") for s in settings for word in (s.flag, s.opposite, *s.drops, *s.adds)}
    words = [part for word in arguments[1:] for part in word.split("=", 1)]
    values = {str(value) for setting in settings for value in (setting.current, *setting.values)}
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word.replace("_", "-") not in known
        if word.startswith("--")
        or ((word in values or (word.isdigit() and len(word) < 7)) and before.replace("_", "-") not in known)
    ]
