"""The log for bug reports: progress, launches, and every error that Outpace recovered from."""

import contextlib
import logging
import logging.handlers
from collections.abc import Iterator
from pathlib import Path

from outpace.redaction import redact

NAME = "debug.log"
_MOST_BYTES = 4 << 20

log = logging.getLogger("outpace")
"""The package's logger. Log nothing above `info`: Python prints that when no log file is open."""


class _WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@contextlib.contextmanager
def written_to(folder: Path) -> Iterator[None]:
    """Append the log to its file in `folder`, and log an error that ends the block."""
    handler = logging.handlers.RotatingFileHandler(
        folder / NAME,
        maxBytes=_MOST_BYTES,
        backupCount=1,
        delay=True,
        encoding="utf-8",
        errors="backslashreplace",
    )
    handler.setFormatter(_WithoutSecrets("%(asctime)s %(threadName)s %(module)s: %(message)s"))
    logging.raiseExceptions = False  # the journal reports a full disk
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        yield
    except Exception:
        log.debug("the command ended with an error", exc_info=True)
        raise
    finally:
        log.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
