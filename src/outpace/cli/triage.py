import sys
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from outpace.cli import common
from outpace.errors import OutpaceError
from outpace.text import decoded
from outpace.units import size

_HEAD_BYTES = 4 << 20
_TAIL_BYTES = 12 << 20
_ADVICE = {
    "device_oom": (
        "The device ran out of memory.",
        "Lower the micro-batch, or turn on recompute or sharding.",
    ),
    "host_oom": (
        "The host ran out of memory.",
        "Use fewer loader workers or ranks a node, or ask for more memory.",
    ),
    "killed": (
        "The job was killed from outside.",
        "Look at its time limit, and at `dmesg` for the OOM killer.",
    ),
    "communication": (
        "The ranks lost each other.",
        "Read the other ranks' logs: one of them may have failed first.",
    ),
    "compile": (
        "A kernel could not be compiled.",
        "Turn compiling off, or change the kernel's settings.",
    ),
    "bad_setting": (
        "The job refused a setting.",
        "Check it against the job's `--help` and its version.",
    ),
    "unknown": ("The log shows no cause that Outpace knows.", "Read its first error."),
}


def triage(
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="A failed job's output, or - for standard input.")
    ],
    as_json: common.Json = False,
) -> None:
    """Say why a job failed, from its log."""
    from outpace.run.failures.triage import read

    reading = read(_text(log))
    if as_json:
        common.print_json(**reading.model_dump())
        return
    why, next_step = _ADVICE[reading.cause]
    if reading.machine_fault:
        why = "The machine is at fault, not the job."
        next_step = "Run it again, on another node if you can."
    if reading.requested_bytes:
        room = f", of {size(reading.capacity_bytes)} in all" if reading.capacity_bytes else ""
        why += f" It asked for {size(reading.requested_bytes)} more{room}."
    common.say(
        f"{reading.cause}: {why}", next_step, *(f"  | {line}" for line in reading.log.splitlines())
    )


def _text(path: Path) -> str:
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            content = _both_ends(file)
    except OSError as error:
        raise OutpaceError(
            f"{path} cannot be read: {error.strerror}.", "Give the file of the job's output."
        ) from None
    return decoded(content, "replace")


def _both_ends(file: BinaryIO) -> bytes:
    head = file.read(_HEAD_BYTES)
    tail = b""
    while chunk := file.read(_TAIL_BYTES):
        tail = (tail + chunk)[-_TAIL_BYTES:]
    return head + tail
