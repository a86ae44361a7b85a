"""Starts the probe in a new interpreter. Nothing here imports torch: the job does that when it wants to."""

from __future__ import annotations

import json
import os
from typing import Any

from . import channel, counting, divert, imports, memory_limit, options, saves, schedule, seeds, uploads


def start() -> None:
    config = json.loads(os.environ["OUTPACE_PROBE"])
    channel.note(config, "python")
    divert.install(config["writable"], config["diverted"])
    if config["copy"]:
        imports.relocate(config["project"], config["copy"], config["patched"])
    uploads.install()
    seeds.install()
    if config["audit"]:
        options.install()
        saves.install()
    if config["describe"]:
        options.describe_when_it_ends(lambda found: channel.note(config, "description", json.dumps(found)))
    if config["resume_from"]:
        schedule.ask_to_resume(config["resume_from"])
    if config["count_updates"]:
        imports.after("torch", lambda torch: counting.install(config["temporary"]))
    if config["observe"]:
        imports.after("torch", lambda torch: _attach(config))


def _attach(config: dict[str, Any]) -> None:
    from .updates import Tracker

    channel.note(config, "torch")
    if config["memory_limit_bytes"]:
        memory_limit.install(config["memory_limit_bytes"])
    Tracker(config).install()
