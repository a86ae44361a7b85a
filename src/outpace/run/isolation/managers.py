"""Keeps package managers from changing the job's environment: a trial uses it as it is."""

import re
import shlex
import shutil
from pathlib import Path

from outpace.job.layout import Layout, read_text

PROGRAMS = ("uv", "pixi", "poetry", "conda", "mamba", "micromamba")
_STATIC = ("uv", "pixi", "micromamba")
"""Managers that may be linked statically.

Under `--isolation copy`, nothing but a stand-in on PATH would stop them.
"""
SCREEN = "outpace-screen"
SKIPPED = "skipped in an Outpace trial"
VARIABLES = {
    "UV_NO_SYNC": "1",
    "UV_PYTHON_DOWNLOADS": "never",
    "PIXI_FROZEN": "true",
    "PIXI_NO_INSTALL": "true",
    "PYTHONDONTWRITEBYTECODE": "1",
}
"""Variables that keep `uv run` and `pixi run` from installing, and Python from writing bytecode."""

_SCREEN_SCRIPT = f"""#!/bin/sh
for word; do
  case $word in
    run | exec | activate | shell*) break ;;
    sync | install | reinstall | uninstall | add | remove | update | upgrade | lock | create | \
venv | clean | prune)
      echo "${{1##*/}} $word: {SKIPPED}" >&2
      exit 0 ;;
  esac
done
OUTPACE_SCREENED=$$ exec "$@"
"""


def is_in(layout: Layout) -> bool:
    """Return whether the job's command or one of its wrappers names a package manager."""
    texts = [layout.command.text(), *(read_text(layout.project / name) for name in layout.wrappers)]
    return not set(PROGRAMS).isdisjoint(re.findall(r"\w+", " ".join(texts)))


def write_stand_ins(folder: Path) -> None:
    """Write the screen, a script that runs a manager's command unless it would install.

    The preloaded library sends every manager through it, and so do the stand-ins that this writes
    for PATH.
    """
    scripts = {SCREEN: _SCREEN_SCRIPT}
    for name in _STATIC:
        if real := shutil.which(name):
            scripts[name] = f'#!/bin/sh\nexec {shlex.join([str(folder / SCREEN), real])} "$@"\n'
    for name, script in scripts.items():
        (folder / name).write_text(script)
        (folder / name).chmod(0o700)
