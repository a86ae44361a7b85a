"""Launches one of Outpace's own programs in a variant's sandbox.

Such a program calls a function, sends requests to a server, or supervises a scored run.
"""

import contextlib
import functools
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from outpace.errors import OutpaceError
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.run.listener import Event
from outpace.run.mode import Mode
from outpace.units import parse_seconds
from outpace.verify.evidence import Array
from outpace.workloads.context import Context

_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"


@functools.cache
def jobs_python(named: str) -> str:
    """Return the path of the named interpreter, or by default of the first that has torch."""
    for python in [named] if named else ["python", "python3", sys.executable]:
        path = shutil.which(python)
        if path and subprocess.run([path, "-c", _HAS_TORCH], capture_output=True).returncode == 0:
            return path
    raise OutpaceError(
        f"{named or 'python'} has no torch.",
        "Activate the job's environment, or name it with --python.",
    )


def in_the_jobs_python(python: str, module: str) -> Mode:
    """Return the mode that runs one of the probe's programs in the job's interpreter."""
    return Mode(
        observe=False, prefix=(jobs_python(python), "-m", f"_outpace_probe.programs.{module}")
    )


def in_our_python(module: str, **more: Any) -> Mode:
    """Return the mode that runs a module of Outpace, isolated from the job's Python path."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return Mode(observe=False, prefix=(sys.executable, "-I", "-c", code), **more)


@contextlib.contextmanager
def started(
    context: Context, job: Job, variant: Variant, mode: Mode, deadline: float | None = None
) -> Iterator[Launch]:
    """Launch the variant, and yield the launch once it waits at its first gate."""
    limits = Limits(
        parse_seconds(job.timeout),
        min(context.launch_deadline, deadline or np.inf),
        context.workspace.closing,
    )
    with Launch(context.places.current, variant, mode, limits) as launch:
        launch.advance(1)
        yield launch


def ask(launch: Launch, order: str, **fields: Any) -> Event:
    """Send an order to the launch, and return the first rank's answer."""
    return launch.ask(order, **fields)[0]


def arrays(launch: Launch, file: str, layout: list[Event]) -> dict[str, Array]:
    """Read the float64 values that the launch wrote to `file`, and split them by name."""
    values = np.frombuffer(launch.read(file) or b"")
    ends = np.cumsum([0, *(entry["count"] for entry in layout)])
    if len(values) != ends[-1]:
        raise LaunchFailed("crashed", "did not hand over its results")
    return {
        entry["name"]: values[start:end]
        for entry, start, end in zip(layout, ends, ends[1:], strict=False)
    }
