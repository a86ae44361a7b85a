"""Reads a failed job's output, and names the root cause."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import resources
from typing import Literal

from pydantic import BaseModel
from ruamel.yaml import YAML

from outpace.redaction import redact

Cause = Literal[
    "device_oom", "host_oom", "killed", "communication", "compile", "bad_setting", "unknown"
]

_UNEXPLAINED = 6
_RECOVERED = 10
_MESSAGE_CHARACTERS = 900
_MESSAGE_LINES = 4
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIME = re.compile(r"\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]? ")
# The rank prefixes that torchrun, srun --label, mpirun, pdsh, Ray and docker compose write.
_RANK = re.compile(
    r"(?:\[(?:rank|default) ?\d+\]: ?|\s*\d{1,5}: |\[\d+,\d+\]<std\w+>: ?"
    r"|[a-z][a-z.-]*\d[\w.-]*(?:: | +\| )"
    r"|\(\w* ?pid=\d+[^)]*\) )+"
)
_EXCEPTION = re.compile(
    r"\s*(?:[\w.]*(?:Error|Exception)(?::|$)|Segmentation fault|Fatal Python error)"
)
_ONLY_PASSES_ON = re.compile(
    r"\s*[\w.]*(ChildFailed|CalledProcess|Signal|Process(Raised|Exited)|BrokenPipe|EOF"
    r"|Connection\w*)(Error|Exception)"
)
_NEW_MESSAGE = re.compile(
    r"\s*(\[|Traceback|File |[EWI]\d{4} |ERROR|WARNING|INFO|srun:|slurmstepd|==|Killed|Watchdog)"
)
_MILD = re.compile(
    r"Warning:|(?<![=\w])(WARNING|INFO)\b|^\[?[WI]\d{4} |\[W\d* |select_algorithm\.py"
)
_GOES_ON = re.compile(
    r"\b(retrying|skipping|ignoring|falling back|recovered|reducing (the )?batch)\b", re.I
)
_FORCED = "forcefullyexitingvia"
_SIZE = r"(?P<number>\d+(?:\.\d+)?)(?P<unit>[kmgtpe]i?b|bytes|b)"


class Reading(BaseModel):
    """The root cause of a failure, as read from the job's output."""

    log: str = ""
    """The lines of output that show the cause."""
    cause: Cause = "unknown"
    requested_bytes: int | None = None
    capacity_bytes: int | None = None
    allocated_bytes: int | None = None
    machine_fault: bool = False
    """The settings are not to blame, and the same run may work next time."""


class _Sign(BaseModel, extra="forbid"):
    order: int
    cause: Cause
    machine_fault: bool = False
    patterns: list[str] = []


class _SignsFile(BaseModel, extra="forbid"):
    signs: list[_Sign]
    figures: dict[str, list[str]]


@functools.cache
def _signs_file() -> _SignsFile:
    text = (
        resources.files("outpace.run.failures")
        .joinpath("failure_signs.yaml")
        .read_text(encoding="utf-8")
    )
    return _SignsFile.model_validate(YAML(typ="safe", pure=True).load(text))


@dataclass
class _Stream:
    """One rank's lines, with their numbers in the log."""

    numbers: list[int] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def message(self, first: int) -> range:
        """Return the indexes of line `first` and of the lines that may continue its message."""
        end = first + 1
        while end < min(len(self.lines), first + _MESSAGE_LINES):
            if _NEW_MESSAGE.match(self.lines[end]) or _EXCEPTION.match(self.lines[end]):
                break
            end += 1
        return range(first, end)


@dataclass(frozen=True)
class _Hit:
    order: int
    number: int
    sign: _Sign
    text: str
    following: str = ""


def read(log: str) -> Reading:
    """Return the root cause that a failed job's output shows."""
    hits = sorted(
        (hit for stream in _streams(log) for hit in _hits(stream)),
        key=lambda h: (h.order, h.number),
    )
    if not hits:
        return Reading()
    root = hits[0]
    figures: dict[str, int | None] = {}
    if root.sign.cause in ("device_oom", "host_oom"):
        alike = (
            _figures(hit.following)
            for hit in hits[:50]
            if (hit.order, hit.sign) == (root.order, root.sign)
        )
        figures = next((found for found in alike if any(found.values())), {})
    fault = root.sign.machine_fault and root.order != _RECOVERED
    excerpt = redact(root.text)[:_MESSAGE_CHARACTERS]
    return Reading(log=excerpt, cause=root.sign.cause, machine_fault=fault, **figures)


def _streams(log: str) -> list[_Stream]:
    """Split the log by rank, leaving out the frames and source lines of tracebacks.

    A line with no rank prefix belongs to the same rank as the line before it.
    """
    streams: dict[str, _Stream] = {}
    rank = ""
    after_frame = set[str]()
    for number, line in enumerate(_COLOUR.sub("", log).splitlines()):
        if stamp := _TIME.match(line):
            line = line[stamp.end() :]
        if prefix := _RANK.match(line):
            rank = prefix[0].strip()
            line = line[prefix.end() :]
        is_frame = (
            line.lstrip().startswith('File "')
            and line.rstrip().rpartition(", in ")[2].count(" ") == 0
        )
        is_source = rank in after_frame and line.startswith("   ")
        if is_frame or is_source:
            after_frame.add(rank)
        else:
            after_frame.discard(rank)
        if line.strip() and not is_source and not is_frame:
            stream = streams.setdefault(rank, _Stream())
            stream.numbers.append(number)
            stream.lines.append(line)
    return list(streams.values())


def _hits(stream: _Stream) -> Iterator[_Hit]:
    """Yield each known sign of failure in the stream, and each error that no sign explains."""
    pieces = ["".join(line.lower().split()) for line in stream.lines]
    starts = list(itertools.accumulate(map(len, pieces), initial=0))
    text = "".join(pieces)

    def hit(line: int, order: int, sign: _Sign, following: str = "") -> _Hit:
        excerpt = "\n".join(stream.lines[index].strip() for index in stream.message(line))
        return _Hit(order, stream.numbers[line], sign, excerpt, following)

    explained = set()
    for sign in _signs_file().signs:
        offsets = sorted(
            found.start() for p in sign.patterns for found in re.finditer(p.replace(" ", ""), text)
        )
        for index, offset in enumerate(offsets):
            line = bisect.bisect(starts, offset) - 1
            explained.add(line)
            end = next(
                (later for later in offsets[index : index + 9] if later > offset + 60), len(text)
            )
            # torchrun kills the ranks that outlive a failure.
            forced = sign.cause == "killed" and text.find(_FORCED, 0, offset) >= 0
            order = _RECOVERED if forced or _was_survived(stream.lines[line]) else sign.order
            yield hit(line, order, sign, text[offset : min(end, offset + _MESSAGE_CHARACTERS)])
    for line, content in enumerate(stream.lines):
        if content.strip() == "Killed":  # a shell's whole report of SIGKILL
            yield hit(line, _UNEXPLAINED, _Sign(order=_UNEXPLAINED, cause="killed"))
        elif (
            _EXCEPTION.match(content)
            and not _ONLY_PASSES_ON.match(content)
            and explained.isdisjoint(stream.message(line))
        ):
            yield hit(line, _UNEXPLAINED, _Sign(order=_UNEXPLAINED, cause="unknown"))


def _was_survived(line: str) -> bool:
    relayed = "INFO" in line and "Error:" in line
    return bool(_GOES_ON.search(line) or (_MILD.search(line) and not relayed))


def _figures(message: str) -> dict[str, int | None]:
    """Return the sizes that an out-of-memory message states, keyed by the fields of `Reading`."""

    def first(patterns: list[str]) -> int | None:
        for pattern in patterns:
            if found := re.search(pattern.replace(" ", "").replace("SIZE", _SIZE), message):
                # Older versions of torch write GB for GiB.
                unit_bytes = 1 << 10 * "bkmgtpe".index(found["unit"][0])
                return round(float(found["number"][:30]) * unit_bytes)
        return None

    return {f"{name}_bytes": first(patterns) for name, patterns in _signs_file().figures.items()}
