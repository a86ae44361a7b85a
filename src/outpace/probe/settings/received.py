"""Reports what the job really got: its arguments, variables, config files and parsed options."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .. import imports
from . import frameworks, lines, options

STARTED = "outpace-started"
"""A file in the job's TMPDIR with the arguments of each Python process, one JSON list a line."""
_MOST_BYTES = 1 << 20

_at_start: dict[str, Any] = {}
_variables: dict[str, str] = {}


def install(config: dict[str, Any]) -> None:
    _at_start.update(arguments=list(sys.argv), folder=config["copy"] or config["project"])
    _variables.update(os.environ)
    with (
        contextlib.suppress(OSError),
        open(os.path.join(config["temporary"], STARTED), "a") as file,
    ):
        file.write(json.dumps(sys.argv) + "\n")
    options.install()
    # A script may set a variable itself, up to the moment when torch reads it.
    imports.after("torch", lambda torch: _variables.update(os.environ))
    lines.install(config)


def report(variables: list[str], files: list[str], flags: list[str]) -> dict[str, Any]:
    """Return the job's arguments, and what it has for these variables, files and flags.

    The harness asks for this after the timed updates, since it may search the heap.
    """
    utilities = sys.modules.get("torch._dynamo.utils")
    counts = utilities.counters["stats"] if utilities else {}
    return {
        "arguments": [_at_start.get("arguments", []), [str(word) for word in sys.argv]],
        "variables": {name: _variables.get(name) for name in variables},
        "files": {name: _text_of(name) for name in files},
        "parsed": {flag: options.values_of(flag) for flag in flags},
        "frameworks": _framework_options() if flags or files else [],
        "compiled": [counts.get("unique_graphs", 0), counts.get("calls_captured", 0)],
    }


ORDERS: dict[str, Callable[..., dict[str, Any]]] = {
    "received": report,
    "stop_watching": lambda: {"patches": lines.stop()},
}
"""The harness's orders that are answered here."""


def _framework_options() -> list[dict[str, Any]]:
    # For accelerate, `describe` lists the launcher's flags and not the job's options.
    found = list(frameworks.describe(but="accelerate").values())
    with contextlib.suppress(Exception):
        found.append(options.trainer_arguments())
    return found


def _text_of(name: str) -> str | None:
    try:
        with open(os.path.join(_at_start["folder"], name), "rb") as file:
            return file.read(_MOST_BYTES).decode("utf-8", "replace")
    except OSError:
        return None
