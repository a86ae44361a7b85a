"""Asks py-spy, from outside, which threads of a process hold the GIL."""

import contextlib
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

_RATE = 100
_THREAD = re.compile(r"thread \([^)]*\)(?:: (.*))?")


class Spy:
    """A py-spy recording of one process.

    py-spy is optional, and attaching needs a permission that many machines deny. Without either,
    `holders` returns None.
    """

    def __init__(self, process_id: int | None, output: Path) -> None:
        self._output = output
        self._process = None
        program = shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy")
        if program and process_id:
            words = [
                program,
                "record",
                "--pid",
                str(process_id),
                "--gil",
                "--threads",
                "--nonblocking",
            ]
            words += ["--rate", str(_RATE), "--format", "raw", "--output", str(output)]
            self._process = subprocess.Popen(
                words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            assert self._process.stdout is not None
            self._process.stdout.readline()  # it has attached, or given up
        self._started = time.monotonic()

    def holders(self) -> dict[str, float] | None:
        """Stop recording, and return the share of the time for which each thread held the GIL.

        The keys are thread names with every number replaced by N, as the probe reports them.
        """
        if self._process is None:
            return None
        samples = (time.monotonic() - self._started) * _RATE
        self._process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)
        self._process.kill()
        if not self._output.is_file():
            return None
        held: Counter[str] = Counter()
        for line in self._output.read_text(errors="replace").splitlines():
            stack, _, count = line.rpartition(" ")
            named = _THREAD.fullmatch(stack.partition(";")[0])
            if named and named[1] and count.isdecimal():
                held[re.sub(r"\d+", "N", named[1])] += int(count)
        return {name: min(1.0, count / samples) for name, count in held.items()}
