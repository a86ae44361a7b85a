"""The connection between the harness and one node's agent. Each end proves that it has the allocation's key."""

import socket
import struct
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

from pydantic import BaseModel

BROKEN = (OSError, EOFError, AuthenticationError)
KEY = "key"
_PATIENCE_SECONDS = 60


class Doorplate(BaseModel):
    """What an agent leaves in the allocation's folder, which lies on a file system that all nodes share."""

    node: str
    index: int
    nodes: int
    host: str
    port: int
    job: str
    gpus: int
    started_at: float


def doorplates(folder: Path) -> list[Doorplate]:
    """Empty until every agent has left one."""
    found = [Doorplate.model_validate_json(path.read_bytes()) for path in folder.glob("node-*.json")]
    return sorted(found, key=lambda plate: plate.index) if found and len(found) == found[0].nodes else []


def connect(plate: Doorplate, key: bytes) -> Connection:
    link = _wrapped(socket.create_connection((plate.host, plate.port), _PATIENCE_SECONDS))
    answer_challenge(link, key)
    deliver_challenge(link, key)
    return _patient(link)


def accept(stream: socket.socket, key: bytes) -> Connection:
    link = _wrapped(stream)
    deliver_challenge(link, key)
    answer_challenge(link, key)
    return _patient(link)


def _patient(link: Connection) -> Connection:
    """Past the greeting, an answer may take as long as a file system does. Keep-alive probes find a dead node."""
    with socket.fromfd(link.fileno(), socket.AF_INET, socket.SOCK_STREAM) as stream:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 15 * _PATIENCE_SECONDS, 0))
    return link


def _wrapped(stream: socket.socket) -> Connection:
    stream.settimeout(None)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PATIENCE_SECONDS)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _PATIENCE_SECONDS, 0))
    return Connection(stream.detach())
