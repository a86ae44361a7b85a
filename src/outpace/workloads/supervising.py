"""Helpers for Outpace's programs that start and supervise the user's command in the sandbox."""

import contextlib
import os
import platform
import subprocess
import sys
from typing import Any

import psutil

from outpace.run import processes
from outpace.run.places import gpus


def start(
    values: dict[str, Any], more_words: list[str] | None = None, **more: Any
) -> subprocess.Popen[bytes]:
    """Start the command in `sys.argv`, with each `{name}` replaced by its entry in `values`.

    The environment is filled in the same way, and gets each value as `OUTPACE_<NAME>`.
    """

    def filled(text: str) -> str:
        for name, value in values.items():
            text = text.replace(f"{{{name}}}", str(value))
        return text

    variables = {name: filled(value) for name, value in os.environ.items()}
    variables |= {f"OUTPACE_{name.upper()}": str(value) for name, value in values.items()}
    return subprocess.Popen(
        [*map(filled, sys.argv[1:]), *(more_words or [])], env=variables, **more
    )


def resident_bytes(process: subprocess.Popen[bytes]) -> int:
    """Return the largest resident memory among the process and its descendants."""
    sizes = [0]
    with contextlib.suppress(psutil.Error):
        for member in processes.with_descendants([psutil.Process(process.pid)]):
            sizes.append(member.memory_info().rss)
    return max(sizes)


def machine() -> dict[str, Any]:
    """Return the fields of a `Machine` that describes this one."""
    found = gpus.survey()
    cores = os.cpu_count() or 1
    name = found.gpus[0].name if found.gpus else f"{platform.machine()} processor"
    described = {
        "device": "cuda" if found.gpus else "cpu",
        "device_name": name,
        "hardware": found.hardware,
    }
    return {
        **described,
        "ranks": max(1, len(found.gpus)),
        "threads": cores,
        "cores": cores,
        "versions": {},
    }
