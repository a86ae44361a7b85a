"""The probe's end of the channel: one JSON object a line, over a Unix or TCP socket."""

from __future__ import annotations

import array
import base64
import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterable
from typing import Any


class Channel:
    def __init__(self, config: dict[str, Any]) -> None:
        address = config["address"]
        if isinstance(address, str):
            self._socket = socket.socket(socket.AF_UNIX)
            folder, name = os.path.split(address)
            # A socket's path has a short length limit, so a long one goes through a descriptor.
            handle = os.open(folder, os.O_RDONLY)
            try:
                self._socket.connect(
                    address if len(os.fsencode(address)) < 100 else f"/proc/self/fd/{handle}/{name}"
                )
            finally:
                os.close(handle)
        else:
            self._socket = socket.create_connection((address[0], address[1]))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(None)  # the job may have set a default timeout
        self._lines = self._socket.makefile("rb")
        self.send("hello", token=config["token"])

    def send(self, event: str, **fields: Any) -> None:
        self._socket.sendall(json.dumps({"event": event, **fields}).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """Wait for the harness's next order. End the process if the harness is gone."""
        line = self._lines.readline()
        if not line:
            os._exit(1)  # the harness is gone, and a trial must not outlive it
        order: dict[str, Any] = json.loads(line)
        return order

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


def note(config: dict[str, Any], what: str, detail: str = "") -> None:
    """Tell the harness how far this process got, so that it can explain a job with no updates."""
    with contextlib.suppress(OSError), contextlib.closing(Channel(config)) as channel:
        channel.send("note", what=what, detail=detail)


def pack(values: Iterable[float]) -> str:
    """Encode the values as little-endian float64, in base64."""
    numbers = array.array("d", values)
    if sys.byteorder == "big":
        numbers.byteswap()
    return base64.b64encode(numbers.tobytes()).decode()
