"""Launches one of Outpace's own programs in a variant's sandbox: a function's caller, a load client, a run's minder."""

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
from outpace.run.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.run.listener import Event
from outpace.run.mode import Mode
from outpace.units import parse_seconds
from outpace.verify.evidence import Array
from outpace.workloads.context import Context

_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"


@functools.cache
def jobs_python(named: str) -> str:
    for python in [named] if named else ["python", "python3", sys.executable]:
        path = shutil.which(python)
        if path and subprocess.run([path, "-c", _HAS_TORCH], capture_output=True).returncode == 0:
            return path
    raise OutpaceError(
        f"{named or 'python'} has no torch.", "Activate the job's environment, or name it with --python."
    )


def in_the_jobs_python(python: str, module: str) -> Mode:
    return Mode(observe=False, prefix=(jobs_python(python), "-m", f"_outpace_probe.{module}"))


def in_our_python(module: str, **more: Any) -> Mode:
    """Isolated from the job's Python path."""
    code = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); from {module} import main; main()"
    return Mode(observe=False, prefix=(sys.executable, "-I", "-c", code), **more)


@contextlib.contextmanager
def started(
    context: Context, job: Job, variant: Variant, mode: Mode, deadline: float | None = None
) -> Iterator[Launch]:
    limits = Limits(parse_seconds(job.timeout), min(context.deadline, deadline or np.inf), context.workspace.closing)
    with Launch(context.places.current, variant, mode, limits) as launch:
        launch.advance(1)
        yield launch


def ask(launch: Launch, order: str, **fields: Any) -> Event:
    return launch.ask(order, **fields)[0]


def arrays(launch: Launch, file: str, layout: list[Event]) -> dict[str, Array]:
    values, ends = np.frombuffer(launch.read(file) or b""), np.cumsum([0, *(entry["count"] for entry in layout)])
    if len(values) != ends[-1]:
        raise LaunchFailed("crashed", "did not hand over its results")
    return {entry["name"]: values[start:end] for entry, start, end in zip(layout, ends, ends[1:], strict=False)}
