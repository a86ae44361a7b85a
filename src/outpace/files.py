"""Writes that a kill or a full disk cannot leave half done."""

import contextlib
import os
import shutil
from pathlib import Path

from outpace.errors import OutpaceError


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` atomically, following a symbolic link and keeping the file's mode."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.outpace")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        os.replace(partial, path)
    except OSError as error:
        raise OutpaceError(
            f"Cannot write {path}: {error.strerror}.", "Fix that, then run this again."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
