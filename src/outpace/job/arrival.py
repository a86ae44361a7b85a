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
    """Return the fields of the `received` order, which asks the probe what the job was given."""
    settings = intent.settings.values()
    return {
        "flags": [setting.flag for setting in settings if setting.flag],
        "variables": [setting.env for setting in settings if setting.env],
        "files": sorted({setting.file for setting in settings if setting.key and setting.file}),
    }


def received(intent: Intent, answers: Sequence[Answer], started: list[Arguments]) -> Received:
    """Summarise what the ranks answered about the settings that they were given.

    `started` holds the arguments of each Python process of the launch, including the launchers.
    """
    missed = {
        name: answer
        for name, setting, value in _changed(intent)
        for answer in answers
        if not _is_given(setting, value, answer, started)
    }
    return Received(
        held={
            name: _held(setting, missed.get(name, answers[0]))
            for name, setting in intent.settings.items()
        },
        absent=list(missed),
        other_arguments=_other_arguments(intent, answers[0]["arguments"][-1]),
        compiled=(
            sum(answer["compiled"][0] for answer in answers),
            sum(answer["compiled"][1] for answer in answers),
        ),
    )


def without_effect(intent: Intent, baseline: Received, candidate: Received) -> dict[str, str]:
    """Return a sentence for each change that did not reach the job or did not run.

    The keys are the changes' names in a choice.
    """
    found = {
        name: f"no line that {name} changes was run before the timing ended"
        for name in candidate.not_run
    }
    for name, setting, value in _changed(intent):
        if why := _why_not_reached(name, setting, value, baseline, candidate):
            found[name] = f"{name}={value} did not reach the job: {why}"
    for name, is_first in intent.compiling.items():
        # A library may have compiled something in the baseline too.
        if not candidate.compiled[0] or (is_first and candidate.compiled == baseline.compiled):
            found.setdefault(name, f"{name} compiled no graph")
    return found


def stopped_before_the_job(intent: Intent, started: list[Arguments]) -> dict[str, str]:
    """Return a sentence for each flag of a failed launch that did not reach the job.

    These are the changed flags that no Python process was given, other than a wrapper.
    """
    jobs = [words for words in started if PurePath(words[0]).name not in intent.wrappers]
    changes = list(_changed(intent))
    has_other_changes = len(changes) < len(intent.choice) or any(
        not s.flag or s.launcher for _, s, _ in changes
    )
    if has_other_changes and not jobs:  # another change may have stopped the launcher
        return {}
    return {
        name: (
            f"{name}={value} did not reach the job: "
            "the launch failed, and no process of the job had been given it"
        )
        for name, setting, value in changes
        if setting.flag and not setting.launcher
        if not any(flags.is_set(words, setting, value) or str(value) in words for words in jobs)
    }


def _changed(intent: Intent) -> Iterator[tuple[str, Setting, Value]]:
    for name, value in intent.choice.items():
        if (
            (setting := intent.settings.get(name))
            and value != setting.current
            and name not in intent.unseen
        ):
            yield name, setting, value


def _why_not_reached(
    name: str, setting: Setting, value: Value, baseline: Received, candidate: Received
) -> str | None:
    """Return why a changed setting did not reach the job, or None if it seems to have.

    A job may convert a value or derive another from it, so the value that it holds is compared with
    the baseline's.
    """
    before = baseline.held.get(name)
    now = candidate.held.get(name, [])
    if before is not None and now != before:
        return None
    translated = _is_translated(setting, value, baseline.other_arguments, candidate.other_arguments)
    if name in candidate.absent:
        if translated:
            return None
        if setting.flag:
            return "it is not in the job's arguments"
        if setting.env:
            return "it is not in the job's environment"
        return f"it is not in the job's copy of {setting.file}"
    # Unless a parser took the flag, an option of the same name may be an unrelated one.
    if before and before[0] is not None and not setting.env and not translated:
        return f"the job replaces it with {before[0]}"
    if (
        before
        and setting.current is not None
        and setting.current in before[1:]
        and not setting.launcher
    ):
        return f"the job replaces it with {setting.current}"
    return None


def _is_translated(setting: Setting, value: Value, before: Arguments, now: Arguments) -> bool:
    """Return whether a wrapper passed the setting on under another name."""
    if now.count(str(value)) > before.count(str(value)):
        return True
    is_switch = isinstance(value, bool) or setting.env is not None
    flags_now = [word for word in now if word[:1] == "-"]
    flags_before = [word for word in before if word[:1] == "-"]
    return is_switch and flags_now != flags_before


def _held(setting: Setting, answer: Answer) -> list[Scalar]:
    """Return the values that one rank holds for a setting.

    The first is the parser's or the environment's, or None if there is none. The values of
    framework options with the same name come last.
    """
    if setting.env:
        return [answer["variables"][setting.env]]
    spelling = setting.spelling.lstrip("-+").replace("-", "_")
    parsed = (
        []
        if setting.launcher
        else [v for v in answer["parsed"].get(setting.flag, []) if v is not None]
    )
    return [
        *(parsed or [None]),
        *(found[spelling] for found in answer["frameworks"] if spelling in found),
    ]


def _is_given(setting: Setting, value: Value, answer: Answer, started: list[Arguments]) -> bool:
    """Return whether a rank was given the value. It counts as given if that cannot be seen."""
    if setting.env:
        return bool(answer["variables"][setting.env] == str(value))
    if setting.key and setting.file:
        # The job may have removed its config, or be writing it.
        with contextlib.suppress(ValueError):
            config = config_files.parse(setting.file, answer["files"][setting.file] or "")
            keys = dict(config_files.leaves(config))
            return bool(keys.get(setting.key, value) == value)
        return True
    if setting.launcher:  # the probe cannot see a launcher that is not written in Python
        launchers = [words for words in started if PurePath(words[0]).name in _LAUNCHERS]
        return not launchers or any(
            flags.is_set(words, setting, value, launcher=True) for words in launchers
        )
    return any(flags.is_set(words, setting, value) for words in answer["arguments"])


def _other_arguments(intent: Intent, arguments: Arguments) -> Arguments:
    """Return the flags that belong to no setting, and the values that are safe to store.

    A value is kept only if it is a small integer or one that a setting may have. Any other could be
    a secret, or a time of day.
    """
    settings = intent.settings.values()
    known = {
        str(word).replace("_", "-")
        for s in settings
        for word in (s.flag, s.opposite, *s.drops, *s.adds)
    }
    words = [part for word in arguments[1:] for part in word.split("=", 1)]
    values = {str(value) for setting in settings for value in (setting.current, *setting.values)}
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word.replace("_", "-") not in known
        if word.startswith("--")
        or (
            (word in values or (word.isdigit() and len(word) < 7))
            and before.replace("_", "-") not in known
        )
    ]
