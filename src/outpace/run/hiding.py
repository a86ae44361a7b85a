"""Keeps a coding agent from reading some files. All else stays as it is, since it needs its keys and the network."""

import functools
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outpace.run import bubblewrap, landlock


@dataclass(frozen=True)
class Blinkers:
    prefix: list[str] = field(default_factory=list)
    confine: Callable[[], None] | None = None


def blinkers(isolation: str, hidden: Sequence[Path]) -> Blinkers | None:
    """None where this isolation cannot hide them."""
    if not hidden:
        return Blinkers()
    if isolation == "landlock":
        return Blinkers(confine=functools.partial(landlock.hide, list(hidden)))
    if isolation != "bubblewrap":
        return None
    # In a process namespace of its own, so that /proc shows it no other process's view of the files.
    words = [
        "bwrap",
        "--die-with-parent",
        "--dev-bind",
        "/",
        "/",
        "--unshare-pid",
        "--proc",
        "/proc",
        "--cap-drop",
        "ALL",
    ]
    words += [word for path in hidden for word in bubblewrap.covering(path)]
    quiet = subprocess.DEVNULL
    return None if subprocess.run([*words, "true"], stdout=quiet, stderr=quiet).returncode else Blinkers([*words, "--"])
