"""Connects one of Outpace's own programs to the harness as one rank, and answers its orders."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from typing import Any

from .. import channel
from ..settings import lines, received, sources


def config() -> dict[str, Any]:
    found: dict[str, Any] = json.loads(os.environ["OUTPACE_PROBE"])
    return found


def serve(worker: Any) -> None:
    """Answer the harness's orders until it ends. An order names one of the worker's methods."""
    lines.install(config())
    link = channel.Channel(config())
    worker.link = link
    link.send(
        "rank",
        rank=0,
        ranks=1,
        uuid=None,
        **sources.describe(config()["project"], config()["copy"]),
    )
    link.send("gate", seconds=0.0, held_seconds=0.0, compiles=0)
    while True:
        order = link.receive()
        name = order.pop("order")
        handler = received.ORDERS.get(name) or getattr(worker, name)
        link.send("answer", **handler(**order))


def load(entry: str) -> Any:
    """Import `file.py:name`, with the file's folder on the path as when it is run as a script."""
    file, _, name = entry.rpartition(":")
    path = os.path.abspath(file)
    key = os.path.splitext(os.path.basename(path))[0]
    if getattr(sys.modules.get(key), "__file__", path) != path:
        key = f"{key}_{len(sys.modules)}"
    if key not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, path)
        sys.path.insert(0, os.path.dirname(path))
        sys.modules[key] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[key])
    found = sys.modules[key]
    for part in name.split("."):
        found = getattr(found, part)
    return found
