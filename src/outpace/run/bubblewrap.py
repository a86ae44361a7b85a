"""Isolation by bubblewrap: an overlay at the project's own path, and all else read-only but scratch and caches."""

import os
import re
import shutil
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

from outpace.run.sandbox import Request, Sandbox, Seal, write_files

_ACCELERATORS = re.compile(r"nvidia|dri$|kfd$|dxg$|infiniband$|gdrdrv$|accel|davinci|devmm_svm$|hisi_hdc$")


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
    words += _sealing(request) if request.seal else ["--dev-bind", "/dev", "/dev"]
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
    if request.seal:
        words += _hiding(request.seal)
    for folder in (request.scratch, *request.caches):
        words += ["--bind", str(folder), str(folder)]
    words += ["--chdir", str(request.project), "--"]
    return Sandbox(
        request.scratch, request.project, [request.scratch, *overlaid, *request.caches], words, changes=upper
    )


def _sealing(request: Request) -> list[str]:
    """Started by root, bubblewrap would keep the capabilities that undo its mounts."""
    words = ["--unshare-net", "--unshare-ipc", "--cap-drop", "ALL", "--dev", "/dev"]
    for node in sorted(Path("/dev").iterdir()):
        if _ACCELERATORS.match(node.name):
            words += ["--dev-bind", str(node), str(node)]
    if Path("/run").is_dir() and not any(path.is_relative_to("/run") for path in (request.project, request.scratch)):
        words += ["--tmpfs", "/run"]  # the sockets of the machine's services
    return words


def covering(path: Path) -> list[str]:
    return ["--tmpfs", str(path)] if path.is_dir() else ["--dev-bind", "/dev/null", str(path)]


def _hiding(seal: Seal) -> list[str]:
    words = [word for path in seal.hidden for word in covering(path)]
    return words + [word for folder in seal.shown for word in ("--ro-bind", str(folder), str(folder))]


def _runs(sandbox: Sandbox) -> bool:
    try:
        # No pipes: when bubblewrap fails half-way, its child may stay and hold them open.
        quiet = subprocess.DEVNULL
        return subprocess.run([*sandbox.prefix, "/bin/sh", "-c", ":"], stdout=quiet, stderr=quiet).returncode == 0
    except OSError:
        return False
