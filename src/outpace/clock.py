"""The clock that budgets and deadlines are on. It stands still while the whole run waits in a cluster's queue."""

import contextlib
import threading
import time
from collections.abc import Iterator

_lock = threading.Lock()
_pauses, _paused_at, _paused_seconds = 0, 0.0, 0.0


def now() -> float:
    with _lock:
        return (_paused_at if _pauses else time.monotonic()) - _paused_seconds


@contextlib.contextmanager
def paused() -> Iterator[None]:
    global _pauses, _paused_at, _paused_seconds
    with _lock:
        _pauses, _paused_at = _pauses + 1, _paused_at if _pauses else time.monotonic()
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            _paused_seconds += 0.0 if _pauses else time.monotonic() - _paused_at
