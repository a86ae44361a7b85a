"""Isolation by bubblewrap.

The project gets an overlay at its own path. All else is read-only, except scratch and caches.
"""

import os
import re
import shutil
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

from outpace.run.isolation.sandbox import Sandbox, SandboxRequest, Seal, write_files

_ACCELERATORS = re.compile(
    r"nvidia|dri$|kfd$|dxg$|infiniband$|gdrdrv$|accel|davinci|devmm_svm$|hisi_hdc$"
)


def works(request: SandboxRequest) -> bool:
    """Return whether a sandbox starts here.

    Only trying tells: old versions have no overlays, and many clusters forbid user namespaces.
    """
    return shutil.which("bwrap") is not None and _runs(prepare(request))


def usable_outputs(request: SandboxRequest) -> list[Path]:
    """Return the nearest existing folder of each output, if an overlay can be mounted on it."""
    existing = {
        next(p for p in (output, *output.parents) if p.is_dir()) for output in request.outputs
    }
    usable: list[Path] = []
    for number, folder in enumerate(sorted(existing)):
        nested = any(folder.is_relative_to(other) for other in (request.project, *usable))
        attempt = replace(request, scratch=request.scratch / str(number), outputs=[*usable, folder])
        if not nested and not request.scratch.is_relative_to(folder) and _runs(prepare(attempt)):
            usable.append(folder)
    return usable


def prepare(request: SandboxRequest) -> Sandbox:
    # Without --unshare-pid, --die-with-parent would miss a frozen tree.
    words = [
        "bwrap",
        "--die-with-parent",
        "--unshare-pid",
        "--ro-bind",
        "/",
        "/",
        "--proc",
        "/proc",
    ]
    words += _sealing(request) if request.seal else ["--dev-bind", "/dev", "/dev"]
    overlaid = [*request.outputs, request.project]
    for number, folder in enumerate(overlaid):
        upper = request.scratch / f"upper{number}"
        work = request.scratch / f"work{number}"
        upper.mkdir(parents=True)
        work.mkdir()
        words += ["--overlay-src", str(folder), "--overlay", str(upper), str(work), str(folder)]
    write_files(upper, request)
    for name in [name for name, content in request.files.items() if content is None]:
        (upper / name).parent.mkdir(parents=True, exist_ok=True)
        # A whiteout: an overlay's mark for a removed file.
        os.mknod(upper / name, stat.S_IFCHR, os.makedev(0, 0))
    if request.seal:
        words += _hiding(request.seal)
    for folder in (request.scratch, *request.caches):
        words += ["--bind", str(folder), str(folder)]
    words += ["--chdir", str(request.project), "--"]
    return Sandbox(
        request.scratch,
        request.project,
        [request.scratch, *overlaid, *request.caches],
        words,
        changes=upper,
        output_changes={
            output: request.scratch / f"upper{number}"
            for number, output in enumerate(request.outputs)
        },
    )


def _sealing(request: SandboxRequest) -> list[str]:
    """Return the options that cut off the network, IPC, and devices other than accelerators.

    They also drop all capabilities: started by root, bubblewrap would keep those that can undo its
    mounts.
    """
    words = ["--unshare-net", "--unshare-ipc", "--cap-drop", "ALL", "--dev", "/dev"]
    for node in sorted(Path("/dev").iterdir()):
        if _ACCELERATORS.match(node.name):
            words += ["--dev-bind", str(node), str(node)]
    if Path("/run").is_dir() and not any(
        path.is_relative_to("/run") for path in (request.project, request.scratch)
    ):
        words += ["--tmpfs", "/run"]  # the sockets of the machine's services
    return words


def covering(path: Path) -> list[str]:
    """Return the options that hide `path` by mounting an empty folder or /dev/null over it."""
    return ["--tmpfs", str(path)] if path.is_dir() else ["--dev-bind", "/dev/null", str(path)]


def _hiding(seal: Seal) -> list[str]:
    hidden = [word for path in seal.hidden for word in covering(path)]
    shown = [word for folder in seal.shown for word in ("--ro-bind", str(folder), str(folder))]
    return hidden + shown


def _runs(sandbox: Sandbox) -> bool:
    try:
        # No pipes: when bubblewrap fails half-way, its child may stay and hold them open.
        quiet = subprocess.DEVNULL
        done = subprocess.run([*sandbox.prefix, "/bin/sh", "-c", ":"], stdout=quiet, stderr=quiet)
        return done.returncode == 0
    except OSError:
        return False
