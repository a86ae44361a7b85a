"""The clock that budgets and deadlines are on. It stands still while the run waits in a cluster's queue."""

import contextlib
import time
from collections.abc import Iterator

_paused_seconds = 0.0
_paused_at: float | None = None


def now() -> float:
    return (_paused_at or time.monotonic()) - _paused_seconds


@contextlib.contextmanager
def paused() -> Iterator[None]:
    global _paused_at, _paused_seconds
    _paused_at = started = time.monotonic()
    try:
        yield
    finally:
        _paused_seconds, _paused_at = _paused_seconds + time.monotonic() - started, None
