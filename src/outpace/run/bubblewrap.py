"""Isolation by bubblewrap: an overlay at the project's own path, and all else read-only but scratch and caches."""

import os
import shutil
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

from outpace.run.sandbox import Request, Sandbox, write_files


def works(request: Request) -> bool:
    """Old versions have no overlays, and many clusters forbid user namespaces: only trying tells."""
    return shutil.which("bwrap") is not None and _runs(prepare(request))


def usable_outputs(request: Request) -> list[Path]:
    """The nearest existing folder of each output, where an overlay can be laid on it."""
    existing = {next(p for p in (output, *output.parents) if p.is_dir()) for output in request.outputs}
    usable: list[Path] = []
    for number, folder in enumerate(sorted(existing)):
        nested = any(folder.is_relative_to(other) for other in (request.project, *usable))
        attempt = replace(request, scratch=request.scratch / str(number), outputs=[*usable, folder])
        if not nested and not request.scratch.is_relative_to(folder) and _runs(prepare(attempt)):
            usable.append(folder)
    return usable


def prepare(request: Request) -> Sandbox:
    # Without --unshare-pid, --die-with-parent would miss a frozen tree.
    words = ["bwrap", "--die-with-parent", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc"]
    words += ["--dev-bind", "/dev", "/dev"]
    overlaid = [*request.outputs, request.project]
    for number, folder in enumerate(overlaid):
        upper, work = request.scratch / f"upper{number}", request.scratch / f"work{number}"
        upper.mkdir(parents=True)
        work.mkdir()
        words += ["--overlay-src", str(folder), "--overlay", str(upper), str(work), str(folder)]
    write_files(upper, request)
    for name in [name for name, content in request.files.items() if content is None]:
        (upper / name).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(upper / name, stat.S_IFCHR, os.makedev(0, 0))  # an overlay's mark for a removed file
    for folder in (request.scratch, *request.caches):
        words += ["--bind", str(folder), str(folder)]
    words += ["--chdir", str(request.project), "--"]
    return Sandbox(request.scratch, request.project, [request.scratch, *overlaid, *request.caches], words)


def _runs(sandbox: Sandbox) -> bool:
    try:
        return subprocess.run([*sandbox.prefix, "/bin/sh", "-c", ":"], capture_output=True).returncode == 0
    except OSError:
        return False
