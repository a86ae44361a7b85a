"""Isolation by copying: sources and small files are copied, and everything else is a link."""

import itertools
import os
import shutil
from collections import deque
from pathlib import Path

from outpace.run.isolation.sandbox import Sandbox, SandboxRequest, write_files

# These bounds keep a launch quick in a project that holds its data.
_MOST_ENTRIES = 5000
_MOST_ENTRIES_A_FOLDER = 500
_SMALL_BYTES = 256 << 10
_ALWAYS_LINKED = {".git", ".outpace", "node_modules"}


def prepare(request: SandboxRequest) -> Sandbox:
    root = request.scratch / "copy"
    folder = root / request.project.relative_to("/")
    folder.mkdir(parents=True)
    _link_surroundings(request.project, root)
    needed = {request.project / parent for name in request.files for parent in Path(name).parents}
    _mirror(request.project, folder, needed)
    for name in request.files:
        if (folder / name).parent.resolve().is_relative_to(folder):
            (folder / name).unlink(missing_ok=True)
    write_files(folder, request)
    # Put the changed files in the scratch tree too, for a job that opens one by its absolute path.
    # Looking there costs the probe a little on each read, so both sides of a pair get the folder.
    sandbox = Sandbox(request.scratch, folder, [request.scratch, *request.caches])
    sandbox.diverted.mkdir()
    write_files(sandbox.diverted / request.project.relative_to("/"), request)
    return sandbox


def _link_surroundings(project: Path, root: Path) -> None:
    """Link the entries of the project's parent folders into `root`, so that `../data` is found."""
    for parent in project.parents:
        try:
            names = [entry.name for entry in itertools.islice(os.scandir(parent), _MOST_ENTRIES)]
        except PermissionError:
            continue
        for name in names:
            link = root / parent.relative_to("/") / name
            if not link.exists():
                link.symlink_to(parent / name)


def _mirror(project: Path, folder: Path, needed: set[Path]) -> None:
    pending = deque([project])
    room = _MOST_ENTRIES
    while pending:
        source = pending.popleft()
        target = folder / source.relative_to(project)
        if source != project and source not in needed and (room <= 0 or _is_bulk(source)):
            target.symlink_to(source)
            continue
        target.mkdir(exist_ok=True)
        for entry in os.scandir(source):
            room -= 1
            if entry.is_dir(follow_symlinks=False) or Path(entry.path) in needed:
                pending.append(Path(entry.path))
            elif _is_copied(entry, room):
                shutil.copy2(entry.path, target / entry.name)
            else:
                (target / entry.name).symlink_to(entry.path)


def _is_copied(entry: os.DirEntry[str], room: int) -> bool:
    if not entry.is_file(follow_symlinks=False) or not os.access(entry.path, os.R_OK):
        return False
    return entry.name.endswith((".py", ".sh", ".lock")) or (
        room > 0 and entry.stat().st_size <= _SMALL_BYTES
    )


def _is_bulk(folder: Path) -> bool:
    if folder.name in _ALWAYS_LINKED or not os.access(folder, os.R_OK | os.X_OK):
        return True
    with os.scandir(folder) as entries:
        names = [entry.name for entry in itertools.islice(entries, _MOST_ENTRIES_A_FOLDER + 1)]
    return len(names) > _MOST_ENTRIES_A_FOLDER or "pyvenv.cfg" in names or "conda-meta" in names
