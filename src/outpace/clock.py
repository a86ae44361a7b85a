"""The clock for budgets and deadlines. It pauses while the whole run waits in a cluster queue."""

import contextlib
import threading
import time
from collections.abc import Iterator

_lock = threading.Lock()
_pauses = 0
_paused_at = 0.0
_paused_seconds = 0.0


def now() -> float:
    """Return the monotonic time in seconds, less the time spent paused."""
    with _lock:
        return (_paused_at if _pauses else time.monotonic()) - _paused_seconds


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Stop the clock during the block. Pauses may nest, and overlap between threads."""
    global _pauses, _paused_at, _paused_seconds
    with _lock:
        if not _pauses:
            _paused_at = time.monotonic()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses:
                _paused_seconds += time.monotonic() - _paused_at
