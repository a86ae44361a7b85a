"""Finds, freezes and ends a launch's processes.

Workers leave their process group, so a tag in the environment marks them. A daemon may lose its
environment too. On Linux the tag's hash is therefore also stored in RLIMIT_LOCKS, which every child
inherits and the kernel has ignored since version 2.4.
"""

import contextlib
import hashlib
import shutil
import signal
import stat
import sys
import time
from pathlib import Path

import psutil

TAG = "OUTPACE_TAG"


_LAUNCH_BITS = 22


def _marks(prefix: str) -> range:
    """Return the values of RLIMIT_LOCKS that belong to a tag prefix.

    `WORKSPACE-LAUNCH` gives the one value of that launch, and `WORKSPACE-` those of all the
    workspace's launches.
    """
    workspace, _, launch = prefix.rpartition("-")
    high, low = (
        int.from_bytes(hashlib.sha256(part.encode()).digest()[:5])
        for part in (workspace or prefix, launch)
    )
    first = (high << _LAUNCH_BITS) + (low % (1 << _LAUNCH_BITS) if launch else 0)
    return range(first, first + (1 if launch else 1 << _LAUNCH_BITS))


def mark(process_id: int, tag: str) -> None:
    """Store the tag's hash in the process's RLIMIT_LOCKS, where the system allows it."""
    with contextlib.suppress(psutil.Error, OSError, ValueError, AttributeError):
        psutil.Process(process_id).rlimit(psutil.RLIMIT_LOCKS, (_marks(tag)[0],) * 2)


def tagged(prefix: str) -> list[psutil.Process]:
    """Return the live processes whose tag starts with `prefix`."""
    found = []
    marks = _marks(prefix)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            marked = sys.platform == "linux" and process.rlimit(psutil.RLIMIT_LOCKS)[0] in marks
            if marked:
                matches = process.status() != psutil.STATUS_ZOMBIE
            else:
                matches = process.environ().get(TAG, "").startswith(prefix)
            if matches:
                found.append(process)
    return found


def with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Return the processes and their descendants, which may have cleared their environment."""
    family = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.parent() not in family:
                family.update(process.children(recursive=True))
    return sorted(family, key=lambda process: process.pid)


def send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def reap(prefix: str) -> None:
    """Kill the processes whose tag starts with `prefix`, and their descendants."""
    give_up = time.monotonic() + 30
    while (processes := with_descendants(tagged(prefix))) and time.monotonic() < give_up:
        send(processes, signal.SIGKILL)
        time.sleep(0.01)


def activity(processes: list[psutil.Process]) -> tuple[float, int]:
    """Return the processor seconds used and the bytes read and written so far."""
    seconds = 0.0
    moved = 0
    for process in processes:
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS counts no bytes
            seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            moved += counters.read_chars + counters.write_chars
    return seconds, moved


def has_mapped(process: psutil.Process, library: str) -> bool:
    with contextlib.suppress(psutil.Error, AttributeError):  # macOS does not tell
        return any(library in mapping.path for mapping in process.memory_maps())
    return False


def remove_tree(folder: Path) -> None:
    """Remove a folder, including subfolders that deny their owner access.

    An overlay's work folder does that, and so may anything that a job made.
    """
    shutil.rmtree(folder, ignore_errors=True)
    pending = [folder] if folder.exists() else []
    while pending:
        current = pending.pop()
        with contextlib.suppress(OSError):
            current.chmod(stat.S_IRWXU)
            pending += [
                child for child in current.iterdir() if child.is_dir() and not child.is_symlink()
            ]
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # The guardian process, which cleans up. Its input closes when the harness ends, however that
    # happens.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of a job
    sys.stdin.buffer.read()
    reap(sys.argv[1])
    remove_tree(Path(sys.argv[2]))
