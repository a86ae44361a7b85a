"""Runs one `outpace` command in the background, so that no tool call waits for a long run."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LONGEST_WAIT_SECONDS = 50.0
_PROGRESS_LINES = 6


class CommandTask:
    def __init__(self, folder: Path, words: list[str], given: str = "") -> None:
        self.name = words[0]
        self._scratch = tempfile.TemporaryDirectory(prefix="outpace-task-")
        self._output = Path(self._scratch.name, "out")
        self._progress = Path(self._scratch.name, "progress")
        source = Path(self._scratch.name, "in")
        source.write_text(given, encoding="utf-8", errors="replace")
        with (
            source.open("rb") as stdin,
            self._output.open("wb") as stdout,
            self._progress.open("wb") as stderr,
        ):
            command = [sys.executable, "-P", "-m", "outpace", words[0], "--json", *words[1:]]
            self._process = subprocess.Popen(
                command, cwd=folder, stdin=stdin, stdout=stdout, stderr=stderr
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def result(self, wait_seconds: float) -> dict[str, Any]:
        """Wait a while for the command, and return its progress, its error or its JSON output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(min(max(wait_seconds, 0.0), LONGEST_WAIT_SECONDS))
        running = self.is_running
        progress = self._progress.read_text(errors="replace").splitlines()[-_PROGRESS_LINES:]
        if running:
            return {
                "state": "running",
                "task": self.name,
                "progress": progress,
                "next_step": "Call `poll`.",
            }
        try:
            answer = json.loads(self._output.read_bytes())
        except ValueError:
            answer = {"error": {"cause": "\n".join(progress), "next_step": "Try again."}}
        if "error" in answer:
            return {"state": "failed", "task": self.name, **answer["error"], "progress": progress}
        return {"state": "done", "task": self.name, **answer}

    def stop(self) -> None:
        """Interrupt the command as Ctrl-C would, so that finished trials are kept.

        It is killed if it has not ended after 30 seconds.
        """
        self._process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()
        self._process.wait()
