"""The workspace of a run's launches: isolation, scratch space, and the guardian that cleans up."""

import compileall
import contextlib
import hashlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import outpace.probe
from outpace.errors import OutpaceError
from outpace.run import processes
from outpace.run.isolation import bubblewrap, copy, landlock, managers, preload, refusals, seal
from outpace.run.isolation.sandbox import Sandbox, SandboxRequest, Seal


@dataclass(frozen=True)
class Isolation:
    works: Callable[[SandboxRequest], bool]
    prepare: Callable[[SandboxRequest], Sandbox]


ISOLATIONS = {
    "bubblewrap": Isolation(bubblewrap.works, bubblewrap.prepare),
    "landlock": Isolation(landlock.works, landlock.prepare),
    "copy": Isolation(lambda request: True, copy.prepare),
}
UNPROTECTED = (
    "Neither bubblewrap nor Landlock works here, so Outpace cannot guarantee that a trial leaves "
    "your files alone: native code that writes by absolute path, or through a link, could "
    "overwrite a checkpoint."
)


@dataclass
class Workspace:
    project: Path
    scratch: Path
    tag: str
    isolation: str = "copy"
    outputs: list[Path] = field(default_factory=list)
    """The job's output folders that get an overlay."""
    protected: list[Path] = field(default_factory=list)
    """All of the job's output folders. A cache that overlaps one is not made writable."""
    consents: Callable[[str], bool] = lambda warning: False
    """Asks the user whether to go on in spite of a warning."""
    say: Callable[[str], None] = lambda line: None
    """Shows the user a line of progress."""
    has_seen_update: bool = False
    """Whether any launch has made an update. From then on, a slow start needs no explanation."""
    may_only_infer: bool = False
    """Whether a job that runs a model for a while without an optimizer is taken to have none."""
    wanted_isolation: str = "auto"
    closing: threading.Event = field(default_factory=threading.Event)
    """Set when the run is interrupted, for the launches on other threads."""
    _accepted_copy: bool = False
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def probe_folder(self) -> Path:
        return self.scratch / "probe"

    def new_request(self) -> SandboxRequest:
        scratch = self.scratch / str(next(self._numbers))
        (scratch / "tmp").mkdir(parents=True)
        return SandboxRequest(self.project, scratch, {}, [], self.outputs)

    def sealed(self, request: SandboxRequest, also_hidden: Sequence[Path] = ()) -> SandboxRequest:
        """Return `request` sealed, so that the job can read neither secrets nor `also_hidden`."""
        closed = Seal(seal.hidden(self.project, self.scratch, also_hidden), [self.probe_folder])
        # Empty the hidden files of the project, since a copy of the project would expose them.
        copies = {
            str(path.relative_to(self.project)): b""
            for path in also_hidden
            if path.is_relative_to(self.project) and path.is_file()
        }
        return replace(
            request,
            files={**request.files, **seal.without_keys(self.project), **copies},
            seal=closed,
        )

    def can_seal(self) -> bool:
        return self.isolation != "copy" and ISOLATIONS[self.isolation].works(
            self.sealed(self.new_request())
        )

    def cache_of(self, key: str) -> Path:
        """Return the folder where one sealed variant keeps what it compiles, for later launches."""
        folder = self.scratch / "caches" / key
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def allow_outputs(self, folders: list[str]) -> None:
        self.protected = wanted = [
            (self.project / os.path.expanduser(folder)).resolve() for folder in folders
        ]
        if self.isolation == "bubblewrap":
            self.outputs = bubblewrap.usable_outputs(replace(self.new_request(), outputs=wanted))

    def choose_isolation(self, wanted: str, consents: Callable[[str], bool]) -> None:
        self.consents = consents
        self.wanted_isolation = wanted
        names = list(ISOLATIONS) if wanted == "auto" else [wanted]
        name = next((name for name in names if ISOLATIONS[name].works(self.new_request())), None)
        if name is None:
            raise OutpaceError(f"{wanted} does not work on this machine.", "Leave --isolation out.")
        self.settle_for(name)

    def settle_for(self, name: str) -> None:
        """Use the isolation `name`, the best that works where the trials run.

        Falling back to `copy` needs the user's consent.
        """
        if (
            name == "copy"
            and self.wanted_isolation != "copy"
            and not (self._accepted_copy or self.consents(UNPROTECTED))
        ):
            raise OutpaceError(
                f"{UNPROTECTED} Nothing was run.",
                "Install bubblewrap 0.11 or later, or accept the risk with `--isolation copy`.",
            )
        self.isolation = name
        self._accepted_copy = self._accepted_copy or name == "copy"


@contextlib.contextmanager
def open_workspace(project: Path, owner: str = "") -> Iterator[Workspace]:
    """Create a workspace, and remove it and its processes when the block ends.

    The caller holds the project's lock, so any process that already has the project's tag is a
    stray and is killed.
    """
    identity = os.fsencode(project) + (os.uname().nodename + owner).encode()
    prefix = hashlib.sha256(identity).hexdigest()[:16]
    processes.reap(prefix)
    scratch = Path(tempfile.mkdtemp(prefix="outpace-", dir=_scratch_base(project))).resolve()
    workspace = Workspace(project, scratch, f"{prefix}-{scratch.name}-")
    guardian = subprocess.Popen(
        [sys.executable, "-P", processes.__file__, workspace.tag, scratch],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        # Copy the probe under another name, so that nothing else of the harness's environment is on
        # the job's path.
        package = workspace.probe_folder / "_outpace_probe"
        root = Path(outpace.probe.__file__).parent
        for source in root.rglob("*.py"):  # without their modes, which may be read-only
            target = package / source.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        (package / "sitecustomize.py").rename(workspace.probe_folder / "sitecustomize.py")
        # Compile it now, since a sandbox could not keep what it compiles.
        compileall.compile_dir(workspace.probe_folder, quiet=2)
        refusals.write_stand_ins(workspace.probe_folder / "bin")
        managers.write_stand_ins(workspace.probe_folder / "bin")
        preload.build(workspace.probe_folder)
        yield workspace
    finally:
        guardian.communicate()


def _scratch_base(project: Path) -> Path:
    """Return a writable temporary folder outside the project.

    An overlay's upper folder may not lie inside the folder that it covers.
    """
    for base in map(Path, (tempfile.gettempdir(), "/tmp", "/var/tmp")):
        if os.access(base, os.W_OK) and not base.resolve().is_relative_to(project):
            return base
    raise OutpaceError(
        f"No temporary folder lies outside {project}.", "Run Outpace in the job's own folder."
    )
