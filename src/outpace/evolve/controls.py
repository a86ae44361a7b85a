"""Lets a person steer a run from another terminal, by files that are read between trials."""

import contextlib
import threading
import time
from pathlib import Path

from outpace import clock
from outpace.files import write_whole
from outpace.journal.store import STATE
from outpace.redaction import redact

_LONGEST_NOTE = 2000


class Controls:
    def __init__(self, project: Path) -> None:
        self._folder = project / STATE / "controls"

    def _write(self, name: str, text: str = "") -> None:
        self._folder.mkdir(exist_ok=True)
        write_whole(self._folder / name, text.encode(errors="replace"))

    def pause(self) -> None:
        self._write("paused")

    def stop(self) -> None:
        self._write("stopped")

    def go_on(self) -> None:
        for name in ("paused", "stopped"):
            (self._folder / name).unlink(missing_ok=True)

    def note(self, text: str) -> None:
        self._write(f"note-{time.time_ns()}", redact(text)[:_LONGEST_NOTE])

    def decide(self, node: int, approved: bool) -> None:
        self._write(f"decision-{node}", "yes" if approved else "no")

    @property
    def is_paused(self) -> bool:
        return (self._folder / "paused").exists() and not self.is_stopped

    @property
    def is_stopped(self) -> bool:
        return (self._folder / "stopped").exists()

    @property
    def notes(self) -> list[str]:
        return [path.read_text(encoding="utf-8") for path in sorted(self._folder.glob("note-*"))]

    def decision(self, node: int) -> bool | None:
        """Return whether a held node was approved, or None if it is not decided yet."""
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / f"decision-{node}").read_text() == "yes"
        return None

    def wait_while_paused(self, interrupted: threading.Event) -> None:
        with clock.paused():
            while self.is_paused and not interrupted.wait(0.2):
                pass

    def forget(self) -> None:
        """Delete all the files, since notes and decisions belong to one run."""
        for path in self._folder.glob("*"):
            path.unlink()
