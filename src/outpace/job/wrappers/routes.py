"""The routes from a command through its wrappers, and which of them ends at the job."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from outpace.job import launchers, shell
from outpace.job.wrappers import bash, make, python, tasks
from outpace.job.wrappers.traced import (
    COMMAND,
    Call,
    Sources,
    Word,
    assignment,
    made,
    own_environment,
    plain,
)

WRAPPERS: tuple[Callable[[Call, Sources], list[Call] | None], ...] = (
    tasks.calls,
    make.calls,
    bash.calls,
    python.calls,
)
"""Each returns the calls that a call starts, or None if the call is not of its kind."""

_MOST_DEPTH = 8
_MOST_CALLS = 2000
_NO_JOBS = (
    "echo",
    "printf",
    "cp",
    "mv",
    "ls",
    "cat",
    "test",
    "chmod",
    "rm",
    "git",
    "pip",
    "grep",
    "sed",
    "which",
)
_DISTRIBUTED = re.compile(r"torchrun|torch\.distributed|accelerate|deepspeed|mpirun")


@dataclass(frozen=True)
class Route:
    """Identifies a call again after an edit, which may add or remove calls of other programs."""

    files: tuple[str, ...]
    program: str
    number: int
    """How many earlier calls run the same program through the same files."""

    @classmethod
    def to(cls, calls: Sequence[Call], index: int) -> "Route":
        identity = _identity(calls[index])
        return cls(*identity, sum(_identity(call) == identity for call in calls[:index]))

    def among(self, calls: Sequence[Call]) -> Call:
        """Return this route's call, or a call without words if an edit has broken the wrapper."""
        alike = [call for call in calls if _identity(call) == (self.files, self.program)]
        return alike[self.number] if self.number < len(alike) else Call((), {}, ())


def _identity(call: Call) -> tuple[tuple[str, ...], str]:
    return call.files, call.plain[shell.entry_index(call.plain)]


def ends(sources: Sources) -> list[Call]:
    """Return each call that the command leads to once its wrappers are followed.

    `sources.changed` holds the command, under COMMAND.
    """
    start = Call((), own_environment(), (sources.project,))
    found: list[Call] = []
    for call in bash.run(sources.traced(COMMAND), start, sources, []):
        for end in _followed(call, sources, 0):
            found.append(end)
            if len(found) >= _MOST_CALLS:
                return found
    return found


def likeliest(
    calls: Sequence[Call], sources: Sources, editable: Collection[str] = ()
) -> int | None:
    """Return the index of the call that looks most like the job, without having seen it run."""
    files = [python.file_of(call, sources) for call in calls]
    trainers = {
        name
        for name in files
        if name and re.search(r"\.backward\(|\.(train|fit)\(", sources.text(name))
    }

    def rank(index: int) -> tuple[bool, bool, bool, bool, int, int]:
        call = calls[index]
        file = files[index]
        starts_another = any(
            file in other.files and _is_launch(other, name)
            for other, name in zip(calls, files, strict=True)
        )
        # A file that trains is the job, whatever else it starts.
        is_last = (file in trainers or not starts_another) and not trainers & set(call.files)
        forwards = sum(word.is_end for word in call.words) > 1
        return is_last, file in editable, file in trainers, forwards, len(call.given), index

    return max(
        (i for i, call in enumerate(calls) if _is_launch(call, files[i])), key=rank, default=None
    )


def as_seen(
    calls: Sequence[Call], sources: Sources, arguments: Sequence[str], ranks: int
) -> int | None:
    """Return the index of the call that best matches what the probe saw.

    It must name the same script. Among such calls, the one whose arguments agree best wins.
    """
    script = PurePath(arguments[0]).name

    def rank(index: int) -> tuple[int, bool, int]:
        words = calls[index].plain
        entry = shell.entry_index(words)
        agreement = sum(
            1 if word in arguments else -1 for word in words[entry + 1 :] if "$" not in word
        )
        return agreement, bool(_DISTRIBUTED.search(" ".join(words[:entry]))) == (ranks > 1), -index

    def names_it(call: Call) -> bool:
        entry = call.plain[shell.entry_index(call.plain)]
        last_part = entry.rpartition(".")[2]
        module_file = last_part if "/" in entry else f"{last_part}.py"
        names = [entry, python.file_of(call, sources) or "", module_file]
        return call.plain[0] not in _NO_JOBS and script in [PurePath(name).name for name in names]

    return max(
        (index for index, call in enumerate(calls) if names_it(call)), key=rank, default=None
    )


def line_of(call: Call, sources: Sources) -> int:
    return sources.text(call.site.file).count("\n", 0, call.site.start) + 1


def _is_launch(call: Call, file: str | None) -> bool:
    words = call.plain
    is_aside = (
        words[0] in _NO_JOBS
        or words[1:2] in (["-c"], ["-"])
        or words[1:3] in (["-m", "pip"], ["-m", "venv"])
    )
    return not is_aside and (
        file is not None or (len(words) > 1 and (words[0] == "-m" or shell.launches(words)))
    )


def _followed(call: Call, sources: Sources, depth: int) -> Iterator[Call]:
    """Yield the calls that `call` leads to. A Python file is yielded too: it may be the job."""
    call = _without_launchers(call)
    if not call.given:
        return
    for wrapper in WRAPPERS if depth < _MOST_DEPTH else ():
        if (started := wrapper(call, sources)) is not None:
            for inner in started:
                yield from _followed(inner, sources, depth + 1)
            if wrapper is not python.calls:
                return
            break
    yield call


def _without_launchers(call: Call) -> Call:
    """Return the call without its launchers, but with the variables and folders that they set."""
    words = call.plain
    given = call.given
    prefix = launchers.prefix_of(words)
    variables = {**call.variables, **dict(assignment(given[index]) for index in prefix.assignments)}
    rest = [
        word
        for word in call.words
        if not any(word is launcher for launcher in given[: prefix.length])
    ]
    for index in sorted(prefix.slurm_words):
        if "--export" in (words[index].partition("=")[0], words[index - 1]):
            for found in re.finditer(r"(?<![\w-])([A-Za-z_]\w*)=([^,]*)", plain(given[index].text)):
                variables[found[1]] = given[index].text[found.start(2) : found.end(2)]
        if words[index - 1] == "--wrap":
            rest = [Word(made("sh")), Word(made("-c")), given[index]]
    folders = [start / folder for folder in prefix.folders for start in call.folders]
    return replace(
        call,
        words=tuple(rest),
        variables=variables,
        folders=(*folders, *call.folders),
        launchers=tuple(prefix.names),
    )
