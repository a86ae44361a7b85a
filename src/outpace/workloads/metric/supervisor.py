"""Starts a scored run, stops it at its time limit, and reads the score that it prints.

This program runs in the trial's sandbox.
"""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from outpace.probe.programs import counting, service
from outpace.workloads import supervising

_NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?![\d.])|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
    r"|(?:nan|inf(?:inity)?)(?![a-z]))"
)
_LONGEST_LINE = 1 << 16


def pattern_for(name: str) -> re.Pattern[str]:
    """Return a pattern for the score, printed as `name: 1.5`, `name=1.5`, `name 1.5` or JSON.

    The whole name must match: `val_loss` is not `loss`.
    """
    return re.compile(
        rf"""(?<![\w/.-]){re.escape(name)}["']?(?:\s*[:=]\s*|\s+)"""
        rf"""(?:["']|[\w.]+\()?(?i:({_NUMBER}))"""
    )


class Supervisor:
    link: Any

    def describe(self) -> dict[str, Any]:
        return supervising.machine()

    def run(
        self, seed: int, name: str, seconds: float | None, target: float | None, maximize: bool
    ) -> dict[str, Any]:
        """Run the job, and return its last score, its time, its updates and its peak memory.

        With a target, the run ends at the first score that reaches it.
        """
        os.environ["PYTHONUNBUFFERED"] = "1"
        pipes: dict[str, Any] = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "start_new_session": True,
        }
        job = supervising.start({"seed": seed, "seconds": seconds or ""}, **pipes)
        assert job.stdout is not None
        pattern = pattern_for(name)
        started = time.perf_counter()
        looked_at = 0.0
        pending = b""
        value = None
        peak = 0
        stopped = False
        while not stopped:
            left = seconds - (time.perf_counter() - started) if seconds else 1.0
            readable = select.select([job.stdout], [], [], max(0.0, min(left, 0.5)))[0]
            chunk = os.read(job.stdout.fileno(), 1 << 16) if readable else b""
            ended = not chunk and (bool(readable) or job.poll() is not None)
            last_newline = b"\n" if ended else b""
            *lines, pending = re.split(b"[\r\n]", pending[-_LONGEST_LINE:] + chunk + last_newline)
            sys.stdout.buffer.write(chunk)
            for text in (
                text for line in lines for text in pattern.findall(line.decode(errors="replace"))
            ):
                found = float(text.replace(",", ""))
                value = value if stopped else found
                stopped |= target is not None and (found >= target if maximize else found <= target)
            stopped |= left <= 0
            if ended:
                break
            if time.perf_counter() - looked_at > 1:
                looked_at = time.perf_counter()
                peak = max(peak, supervising.resident_bytes(job))
                if chunk:
                    self.link.send("update")
        if not stopped:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(seconds and max(0.0, seconds - (time.perf_counter() - started)))
        spent = time.perf_counter() - started
        status = job.poll()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(job.pid, signal.SIGKILL)
        sys.stdout.flush()
        if status and not stopped:
            sys.exit(128 - status if status < 0 else status)
        counted = Path(service.config()["temporary"], counting.FILE)
        return {
            "value": value,
            "seconds": spent,
            "updates": counted.stat().st_size if counted.exists() else 0,
            "peak_bytes": peak,
        }


def main() -> None:
    service.serve(Supervisor())
