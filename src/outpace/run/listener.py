"""The harness's end of the channel to the probe."""

import contextlib
import json
import os
import secrets
import selectors
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Event = dict[str, Any]
_LONGEST_SOCKET_PATH = 100


@dataclass(eq=False)
class Connection:
    stream: socket.socket
    trusted: bool = False
    pending: bytearray = field(default_factory=bytearray)

    def send(self, order: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # the wait that follows notices a dead rank
            self.stream.sendall(json.dumps({"order": order, **fields}).encode() + b"\n")

    @property
    def process_id(self) -> int | None:
        """The sender's process ID as the harness sees it, or None if the system does not tell."""
        if sys.platform != "linux" or self.stream.family != socket.AF_UNIX:
            return None
        credentials = self.stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("3i", credentials)[0])


class Listener:
    def __init__(self, scratch: Path) -> None:
        self.token = secrets.token_hex(16)
        path = scratch / f"channel-{self.token[:4]}"
        short = len(os.fsencode(path)) < _LONGEST_SOCKET_PATH
        if short or sys.platform == "linux":
            folder = os.open(scratch, os.O_RDONLY)
            name = str(path) if short else f"/proc/self/fd/{folder}/{path.name}"
            self._server = socket.create_server(name, family=socket.AF_UNIX, backlog=4096)
            os.close(folder)
        else:
            self._server = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.address = (
            str(path) if self._server.family == socket.AF_UNIX else self._server.getsockname()
        )
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)

    def fileno(self) -> int:
        """Return a file descriptor that is readable when `poll` has something to handle."""
        return self._selector.fileno()

    def poll(self, seconds: float) -> Iterator[tuple[Connection, Event]]:
        """Yield the next events, waiting up to `seconds`. A connection's last is `closed`."""
        ready = self._selector.select(seconds)
        # A process that has only just connected may have sent its events and ended.
        while any(key.data is None for key, _ in ready):
            stream, _ = self._server.accept()
            self._selector.register(stream, selectors.EVENT_READ, Connection(stream))
            ready = self._selector.select(0)
        for key, _ in ready:
            yield from ((key.data, event) for event in self._read(key.data))

    def _read(self, connection: Connection) -> Iterator[Event]:
        try:
            chunk = connection.stream.recv(1 << 20)
        except OSError:
            chunk = b""
        connection.pending += chunk
        lines: list[bytearray] = []
        if b"\n" in chunk:
            *lines, connection.pending = connection.pending.split(b"\n")
        if lines and not connection.trusted:
            connection.trusted = self.token.encode() in lines.pop(0)
            chunk = chunk if connection.trusted else b""
        if connection.trusted:
            yield from map(json.loads, lines)
        if not chunk or (not connection.trusted and len(connection.pending) > 1000):
            self._selector.unregister(connection.stream)
            connection.stream.close()
            yield {"event": "closed"}

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            (key.data.stream if key.data else self._server).close()
        self._selector.close()
