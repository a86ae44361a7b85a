"""Runs in the trial's sandbox: starts a scored run, holds it to its time, and reads the score that it prints."""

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

from outpace.probe import counting, service
from outpace.workloads import minding

_NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?![\d.])|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)(?![a-z]))"
_LONGEST_LINE = 1 << 16


def pattern_for(name: str) -> re.Pattern[str]:
    """As `name: 1.5`, `name=1.5`, `name 1.5` or JSON. `val_loss` is not `loss`."""
    return re.compile(rf"""(?<![\w/.-]){re.escape(name)}["']?(?:\s*[:=]\s*|\s+)(?:["']|[\w.]+\()?(?i:({_NUMBER}))""")


class Minder:
    link: Any

    def describe(self) -> dict[str, Any]:
        return minding.machine()

    def run(self, seed: int, name: str, seconds: float | None, target: float | None, maximize: bool) -> dict[str, Any]:
        """With a target, it ends at the first score that reaches it."""
        os.environ["PYTHONUNBUFFERED"] = "1"
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
        job = minding.start({"seed": seed, "seconds": seconds or ""}, **pipes)
        assert job.stdout is not None
        pattern, started, looked_at, pending = pattern_for(name), time.perf_counter(), 0.0, b""
        value, peak, stopped = None, 0, False
        while not stopped:
            left = seconds - (time.perf_counter() - started) if seconds else 1.0
            readable = select.select([job.stdout], [], [], max(0.0, min(left, 0.5)))[0]
            chunk = os.read(job.stdout.fileno(), 1 << 16) if readable else b""
            ended = not chunk and (bool(readable) or job.poll() is not None)
            *lines, pending = re.split(b"[\r\n]", pending[-_LONGEST_LINE:] + chunk + b"\n" * ended)
            sys.stdout.buffer.write(chunk)
            for text in (text for line in lines for text in pattern.findall(line.decode(errors="replace"))):
                found = float(text.replace(",", ""))
                value = value if stopped else found
                stopped |= target is not None and (found >= target if maximize else found <= target)
            stopped |= left <= 0
            if ended:
                break
            if time.perf_counter() - looked_at > 1:
                looked_at, peak = time.perf_counter(), max(peak, minding.resident_bytes(job))
                if chunk:
                    self.link.send("update")
        if not stopped:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(seconds and max(0.0, seconds - (time.perf_counter() - started)))
        spent, status = time.perf_counter() - started, job.poll()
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
    service.serve(Minder())
