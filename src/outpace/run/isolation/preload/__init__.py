"""Builds the library that diverts the writes of native code, shells and child processes.

It also gives the variables that load and configure the library.
"""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from outpace.run.isolation import managers
from outpace.run.isolation.sandbox import Sandbox

_NAME = "liboutpace.so"
_SOURCE = Path(__file__).with_name("library.c")


def build(probe_folder: Path) -> None:
    """Compile the library.

    Without a C compiler there is none, and the probe diverts only what Python writes.
    """
    words = [
        "cc",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-o",
        str(probe_folder / _NAME),
        str(_SOURCE),
        "-ldl",
    ]
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True)


def is_built(probe_folder: Path) -> bool:
    return (probe_folder / _NAME).exists()


def variables(
    probe_folder: Path, project: Path, sandbox: Sandbox, trial: dict[str, str], kept: Iterable[str]
) -> dict[str, str]:
    """Return the variables to add to `trial`.

    The library restores those named in `kept` if a program drops them.
    """
    if not is_built(probe_folder):
        return {}

    def leading(value: str, name: str) -> dict[str, str]:
        return {name: os.pathsep.join(filter(None, [value, trial.get(name)]))}

    # LD_PRELOAD has no way to quote a space, so such a library is found by its name.
    by_name = bool(re.search(r"\s", str(probe_folder)))
    library = _NAME if by_name else str(probe_folder / _NAME)
    own = {
        "OUTPACE_LIBRARY": library,
        "OUTPACE_DIVERTED": str(sandbox.diverted),
        "OUTPACE_WRITABLE": "".join(f"{folder}\n" for folder in [*sandbox.writable, "/dev"]),
        "OUTPACE_PROJECT": str(project),
        "OUTPACE_COPY": str(sandbox.folder) if sandbox.folder != project else "",
        "OUTPACE_SCREEN": str(probe_folder / "bin" / managers.SCREEN),
        "OUTPACE_MANAGERS": f":{':'.join(managers.PROGRAMS)}:",
        **(leading(str(probe_folder), "LD_LIBRARY_PATH") if by_name else {}),
    }
    names = ":".join([*own, *kept, "OUTPACE_KEPT"])
    return {**own, "OUTPACE_KEPT": f":{names}:", **leading(library, "LD_PRELOAD")}
