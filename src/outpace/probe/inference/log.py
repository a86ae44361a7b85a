"""The files in the job's TMPDIR through which the probe and the supervisor talk."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, TextIO

PLAN = "outpace-plan.json"
"""What the probe is to do: the fields of `workloads.inference.plan.Plan`."""
LOGS = "outpace-calls"
"""A folder with a file for each process that called a model. Each line is one JSON object."""
STOPPED = "outpace-stopped"
"""Exists once the probe has ended the job."""


def read_plan(config: dict[str, Any]) -> dict[str, Any]:
    with open(os.path.join(config["temporary"], PLAN)) as file:
        plan: dict[str, Any] = json.load(file)
    return plan


def write(config: dict[str, Any], **entry: Any) -> None:
    """Append to this process's log, without a buffer: the process may be killed at any time."""
    _log_of(config["temporary"], os.getpid()).write(json.dumps(entry) + "\n")


@functools.cache
def _log_of(folder: str, process: int) -> TextIO:
    """Open the log once, since a timed run writes to it at every call."""
    return open(os.path.join(folder, LOGS, str(process)), "a", buffering=1)
