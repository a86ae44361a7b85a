"""Keeps a coding agent from reading some files.

Nothing else is restricted, since the agent needs its keys and the network.
"""

import functools
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outpace.run.isolation import bubblewrap, landlock


@dataclass(frozen=True)
class Hiding:
    """How to start a process with some paths hidden: a command prefix, or a call before exec."""

    prefix: list[str] = field(default_factory=list)
    confine: Callable[[], None] | None = None


def hide_paths(isolation: str, hidden: Sequence[Path]) -> Hiding | None:
    """Return how to hide these paths from a process, or None if this isolation cannot."""
    if not hidden:
        return Hiding()
    if isolation == "landlock":
        return Hiding(confine=functools.partial(landlock.hide, list(hidden)))
    if isolation != "bubblewrap":
        return None
    # The process gets its own PID namespace, so that /proc does not show it another process's view
    # of the files.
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
    if subprocess.run([*words, "true"], stdout=quiet, stderr=quiet).returncode:
        return None
    return Hiding([*words, "--"])
