"""Runs on each node of an allocation: keeps a workspace there, starts what the harness names, and relays the probe."""

import base64
import contextlib
import itertools
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from outpace.errors import OutpaceError
from outpace.job import slurm
from outpace.job.variant import Variant
from outpace.run import gpus, listener
from outpace.run.failure import LaunchFailed
from outpace.run.local import LocalExecution
from outpace.run.mode import Mode
from outpace.run.place import State
from outpace.run.slurm import link, step
from outpace.run.spawn import SRUN_PATH
from outpace.run.workspace import Workspace, open_workspace

GRACE_SECONDS = 300
"""How long the nodes wait for a harness that was killed to be resumed."""
_PACKAGES = Path(__file__).parents[3]
_SHORT_OUTPUT_BYTES, _SMALL_BYTES = 4096, 1 << 20
_JOBS_OWN = "OUTPACE_JOB_VARIABLES"
_OF_A_STEP = re.compile(
    r"SRUN_|SUBMITIT_|PMIX?_|SLURM_(STEP|SRUN_|LAUNCH_|CPU_BIND|OVERLAP|WHOLE|NTASKS|NPROCS|TASKS_PER|GTIDS|KILL_BAD)"
)
_OF_ONE_NODE = re.compile(r"SLURM_(NODEID|PROCID|LOCALID|TASK_PID|\w+_ON_NODE|JOB_GPUS|TOPOLOGY)")


def run_on_every_node(folder: str, job: str | None = None) -> None:
    """What the batch job does. With `job`, the same in an allocation that the user holds."""
    inside = job in (None, os.environ.get("SLURM_JOB_ID"))
    own = {name: value for name, value in os.environ.items() if name.startswith("SLURM_") and inside}
    job = job or os.environ["SLURM_JOB_ID"]
    nodes = subprocess.check_output(["squeue", "-h", "-j", job, "-o", "%D"], text=True).strip()
    # Left in place, what the job asks for each task would hold the one agent to that share of its node.
    variables = {k: v for k, v in os.environ.items() if not re.match(r"SLURM_(\w+_PER_|NTASKS|NPROCS|GPU_BIND)", k)}
    words = ["srun", f"--jobid={job}", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--overlap"]
    words += ["--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--kill-on-bad-exit=1"]
    variables[_JOBS_OWN] = json.dumps({k: v for k, v in own.items() if not _OF_ONE_NODE.match(k)})
    subprocess.run([*words, sys.executable, "-P", "-m", __name__, folder], env=variables, stdin=subprocess.DEVNULL)


def main(folder: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    key, node = (folder / link.KEY).read_bytes(), os.environ["SLURMD_NODENAME"]
    host = _address_of(node)
    with socket.create_server((host, 0)) as server:
        plate = link.Doorplate(
            node=node,
            index=int(os.environ["SLURM_NODEID"]),
            nodes=int(os.environ["SLURM_STEP_NUM_NODES"]),
            host=host,
            port=server.getsockname()[1],
            job=os.environ["SLURM_JOB_ID"],
            gpus=slurm.number(os.environ.get("SLURM_GPUS_ON_NODE")) or len(gpus.survey().gpus),
            started_at=time.time(),
        )
        _look_like_the_jobs_script()
        (folder / f"{node}.part").write_text(plate.model_dump_json())
        (folder / f"{node}.part").rename(folder / f"node-{node}.json")
        give_up = time.monotonic() + GRACE_SECONDS
        while wait([server], max(0, give_up - time.monotonic())):
            harness = None
            with contextlib.suppress(*link.BROKEN):
                harness = link.accept(server.accept()[0], key)
                with harness:
                    return _serve(harness, plate)
            give_up = time.monotonic() + GRACE_SECONDS if harness else give_up


def _address_of(node: str) -> str:
    """The one at which Slurm itself reaches the node."""
    shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True).stdout
    return socket.gethostbyname(next(iter(re.findall(r"NodeAddr=(\S+)", shown)), socket.gethostname()))


def _look_like_the_jobs_script() -> None:
    for name in list(filter(_OF_A_STEP.match, os.environ)):
        del os.environ[name]
    os.environ.update(json.loads(os.environ[_JOBS_OWN]))


def _serve(harness: Connection, plate: link.Doorplate) -> None:
    """Returns when it is told to leave, and raises when the harness is gone."""
    _, project, isolation, variables = harness.recv()
    with open_workspace(project, owner=f"{plate.job}/{plate.node}/{plate.port}") as workspace:
        try:
            workspace.choose_isolation(isolation, lambda warning: True)  # the harness asks the user
        except OutpaceError as error:
            harness.send(("raised", OutpaceError(f"On {plate.node}: {error.cause}", error.next_step)))
            return
        harness.send(("done", workspace.isolation))
        _Node(harness, workspace, variables, is_first=plate.index == 0).serve()


class _Node:
    """The harness calls the public methods by name. It has one launch at a time."""

    def __init__(self, harness: Connection, workspace: Workspace, variables: dict[str, str], is_first: bool) -> None:
        self._harness, self._workspace, self._is_first = harness, workspace, is_first
        self._srun = workspace.probe_folder / "bin" / "srun"
        # Isolated from the job's Python path, on which the probe and the job's own packages lie.
        code = f"import sys; sys.path.append({str(_PACKAGES)!r}); from {step.__name__} import run; run()"
        self._srun.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-c", code])} "$@"\n')
        self._srun.chmod(0o700)
        self._variables = {**variables, SRUN_PATH: str(self._srun)}
        self._execution: LocalExecution | None = None
        self._numbers = itertools.count()
        self._peers: dict[listener.Connection, int] = {}
        self._steps: dict[int, subprocess.Popen[bytes]] = {}
        self._outputs: list[str] = []
        self._told, self._told_at = State(), 0.0

    def serve(self) -> None:
        try:
            while True:
                probe = self._execution and self._execution.listener
                if self._harness in wait([self._harness, *([probe.fileno()] if probe else [])], 0.25):
                    verb, *arguments = self._harness.recv()
                    if verb == "leave":
                        return
                    self._obey(verb, arguments)
                elif probe:
                    self._relay()
        finally:
            self.close()

    def _obey(self, verb: str, arguments: list[Any]) -> None:
        try:
            value = getattr(self, verb)(*arguments)
        except LaunchFailed as failure:
            self._harness.send(("failed", failure.cause, failure.summary))
        else:
            if verb not in ("order", "step"):
                self._harness.send(("done", value))

    def _relay(self) -> None:
        for connection, event in self._running.poll(0):
            if event["event"] == "step":
                event = self._portable(event)
            self._harness.send(("event", self._peers.setdefault(connection, next(self._numbers)), event))
        for number, process in list(self._steps.items()):
            if process.poll() is not None:
                said = self._running.sandbox.scratch / "tmp" / f"step{number}.out"
                short = said.is_file() and said.stat().st_size <= _SHORT_OUTPUT_BYTES
                output = said.read_text(errors="replace") if short else ""
                self._harness.send(("ended", number, self._steps.pop(number).returncode, output))
        if time.monotonic() - self._told_at > 1:  # also a sign of life
            state, self._told_at = self._running.state(), time.monotonic()
            self._harness.send(("state", None if state == self._told else state))
            self._told = state

    @property
    def _running(self) -> LocalExecution:
        assert self._execution is not None
        return self._execution

    @property
    def _own_folders(self) -> dict[str, str]:
        sandbox = self._running.sandbox
        folders = {"<work>": sandbox.folder, "<launch>": sandbox.scratch, "<scratch>": self._workspace.scratch}
        copied = sandbox.folder != self._workspace.project
        return {name: json.dumps(str(path))[1:-1] for name, path in folders.items() if copied or name != "<work>"}

    def _portable(self, event: listener.Event) -> listener.Event:
        """Only what the script changed goes to the other nodes, with marks for the folders that differ there."""
        before, after = self._running.variables, event["variables"]
        changes = {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}
        files = {name: base64.b64encode(content).decode() for name, content in self.written(_SMALL_BYTES).items()}
        text = json.dumps([{**event["step"], "files": files}, changes])
        for mark, folder in self._own_folders.items():
            text = text.replace(folder, mark)
        return {"event": "step", "nodes": event["nodes"], "text": text}

    def step(self, number: int, text: str) -> None:
        for mark, folder in self._own_folders.items():
            text = text.replace(mark, folder)
        wanted, changes = json.loads(text)
        variables = {name: value for name, value in (self._running.variables | changes).items() if value is not None}
        description = self._running.sandbox.scratch / "tmp" / f"step{number}.json"
        description.write_text(json.dumps(wanted))
        self._steps[number] = self._running.spawn([str(self._srun), step.OWN_SHARE, str(description)], variables)

    def open(self, variant: Variant, outputs: list[str]) -> None:
        if outputs != self._outputs:
            self._workspace.allow_outputs(outputs)
            self._outputs = outputs
        if variant.sealed and not self._workspace.can_seal():
            raise LaunchFailed("crashed", f"cannot be sealed on {os.environ['SLURMD_NODENAME']}")
        self._execution = LocalExecution(self._workspace, variant, self._variables)
        self._variables["SLURM_SUBMIT_DIR"] = str(self._execution.sandbox.folder)

    def start(self, variant: Variant, mode: Mode, port: int) -> None:
        self._variables["PET_MASTER_PORT"] = os.environ.get("PET_MASTER_PORT") or str(port)
        (self._running.start if self._is_first else self._running.prepare)(variant, mode)

    def order(self, peer: int, order: str, fields: dict[str, Any]) -> None:
        for connection in [connection for connection, number in self._peers.items() if number == peer]:
            connection.send(order, **fields)

    def state(self) -> State:
        return self._running.state(fresh=True)

    def activity(self) -> tuple[float, int]:
        return self._running.activity()

    def has_loaded_torch(self) -> bool:
        return self._running.has_loaded_torch()

    def freeze(self, frozen: bool) -> None:
        self._running.freeze(frozen)

    def read(self, name: str) -> bytes | None:
        return self._running.read(name)

    def written(self, most_bytes: int) -> dict[str, bytes]:
        return self._running.written(most_bytes)

    def survey(self) -> gpus.Survey:
        return gpus.survey()

    def stop(self) -> None:
        if self._execution:
            self._execution.stop()
        self._peers, self._steps, self._told = {}, {}, State()

    def close(self) -> None:
        self.stop()
        if self._execution:
            self._execution.close()
        self._execution = None


if __name__ == "__main__":
    main(Path(sys.argv[1]))
