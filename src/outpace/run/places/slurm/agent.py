"""The agent that runs on each node of an allocation.

It keeps a workspace there, starts what the harness names, and relays the probe's messages.
"""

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
from outpace.run import listener
from outpace.run.failures.failure import LaunchFailed
from outpace.run.mode import Mode
from outpace.run.places import gpus
from outpace.run.places.local import LocalExecution
from outpace.run.places.place import ExecutionState
from outpace.run.places.slurm import link, step
from outpace.run.places.spawn import SRUN_PATH
from outpace.run.workspace import Workspace, open_workspace

GRACE_SECONDS = 300
"""How long the nodes wait for a harness that was killed to be resumed."""
_PACKAGES = Path(__file__).parents[4]
_SHORT_OUTPUT_BYTES = 4096
_SMALL_BYTES = 1 << 20
_JOBS_OWN = "OUTPACE_JOB_VARIABLES"
_OF_A_STEP = re.compile(
    r"SRUN_|SUBMITIT_|PMIX?_|SLURM_(STEP|SRUN_|LAUNCH_|CPU_BIND|OVERLAP|WHOLE|NTASKS|NPROCS"
    r"|TASKS_PER|GTIDS|KILL_BAD)"
)
_OF_ONE_NODE = re.compile(r"SLURM_(NODEID|PROCID|LOCALID|TASK_PID|\w+_ON_NODE|JOB_GPUS|TOPOLOGY)")


def run_on_every_node(folder: str, job: str | None = None) -> None:
    """Start one agent on each node, and wait until they end.

    The batch job calls this. With `job`, it runs in that allocation, which the user holds.
    """
    inside = job in (None, os.environ.get("SLURM_JOB_ID"))
    own = {
        name: value for name, value in os.environ.items() if name.startswith("SLURM_") and inside
    }
    job = job or os.environ["SLURM_JOB_ID"]
    nodes = subprocess.check_output(["squeue", "-h", "-j", job, "-o", "%D"], text=True).strip()
    # Drop the job's per-task requests, which would limit the one agent to one task's share of its
    # node.
    variables = {
        k: v
        for k, v in os.environ.items()
        if not re.match(r"SLURM_(\w+_PER_|NTASKS|NPROCS|GPU_BIND)", k)
    }
    words = [
        "srun",
        f"--jobid={job}",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        "--overlap",
    ]
    words += ["--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--kill-on-bad-exit=1"]
    variables[_JOBS_OWN] = json.dumps({k: v for k, v in own.items() if not _OF_ONE_NODE.match(k)})
    subprocess.run(
        [*words, sys.executable, "-P", "-m", __name__, folder],
        env=variables,
        stdin=subprocess.DEVNULL,
    )


def main(folder: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    key = (folder / link.KEY).read_bytes()
    node = os.environ["SLURMD_NODENAME"]
    host = _address_of(node)
    with socket.create_server((host, 0)) as server:
        node_address = link.NodeAddress(
            node=node,
            index=int(os.environ["SLURM_NODEID"]),
            nodes=int(os.environ["SLURM_STEP_NUM_NODES"]),
            host=host,
            port=server.getsockname()[1],
            job=os.environ["SLURM_JOB_ID"],
            gpus=slurm.number(os.environ.get("SLURM_GPUS_ON_NODE")) or len(gpus.survey().gpus),
            started_at=time.time(),
        )
        _restore_job_variables()
        (folder / f"{node}.part").write_text(node_address.model_dump_json())
        (folder / f"{node}.part").rename(folder / f"node-{node}.json")
        give_up = time.monotonic() + GRACE_SECONDS
        while wait([server], max(0, give_up - time.monotonic())):
            harness = None
            with contextlib.suppress(*link.BROKEN):
                harness = link.accept(server.accept()[0], key)
                with harness:
                    return _serve(harness, node_address)
            give_up = time.monotonic() + GRACE_SECONDS if harness else give_up


def _address_of(node: str) -> str:
    """Return the address at which Slurm itself reaches the node."""
    shown = subprocess.run(
        ["scontrol", "show", "node", node], capture_output=True, text=True
    ).stdout
    host = next(iter(re.findall(r"NodeAddr=(\S+)", shown)), socket.gethostname())
    return socket.gethostbyname(host)


def _restore_job_variables() -> None:
    """Replace the variables of the agent's step with those that the job's script would see."""
    for name in list(filter(_OF_A_STEP.match, os.environ)):
        del os.environ[name]
    os.environ.update(json.loads(os.environ[_JOBS_OWN]))


def _serve(harness: Connection, node_address: link.NodeAddress) -> None:
    """Serve the harness until it says to leave. Raises if the connection breaks."""
    _, project, isolation, variables = harness.recv()
    with open_workspace(
        project, owner=f"{node_address.job}/{node_address.node}/{node_address.port}"
    ) as workspace:
        try:
            workspace.choose_isolation(isolation, lambda warning: True)  # the harness asks the user
        except OutpaceError as error:
            harness.send(
                ("raised", OutpaceError(f"On {node_address.node}: {error.cause}", error.next_step))
            )
            return
        harness.send(("done", workspace.isolation))
        _Node(harness, workspace, variables, is_first=node_address.index == 0).serve()


class _Node:
    """Runs one launch at a time on this node. The harness calls the public methods by name."""

    def __init__(
        self, harness: Connection, workspace: Workspace, variables: dict[str, str], is_first: bool
    ) -> None:
        self._harness = harness
        self._workspace = workspace
        self._is_first = is_first
        self._srun = workspace.probe_folder / "bin" / "srun"
        # Isolated from the job's Python path, on which the probe and the job's own packages lie.
        code = (
            f"import sys; sys.path.append({str(_PACKAGES)!r}); "
            f"from {step.__name__} import run; run()"
        )
        self._srun.write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-c", code])} "$@"\n'
        )
        self._srun.chmod(0o700)
        self._variables = {**variables, SRUN_PATH: str(self._srun)}
        self._execution: LocalExecution | None = None
        self._numbers = itertools.count()
        self._peers: dict[listener.Connection, int] = {}
        self._steps: dict[int, subprocess.Popen[bytes]] = {}
        self._outputs: list[str] = []
        self._told = ExecutionState()
        self._told_at = 0.0

    def serve(self) -> None:
        try:
            while True:
                probe = self._execution and self._execution.listener
                descriptors = [probe.fileno()] if probe else []
                if self._harness in wait([self._harness, *descriptors], 0.25):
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
            self._harness.send(
                ("event", self._peers.setdefault(connection, next(self._numbers)), event)
            )
        for number, process in list(self._steps.items()):
            if process.poll() is not None:
                path = self._running.sandbox.scratch / "tmp" / f"step{number}.out"
                short = path.is_file() and path.stat().st_size <= _SHORT_OUTPUT_BYTES
                output = path.read_text(errors="replace") if short else ""
                self._harness.send(("ended", number, self._steps.pop(number).returncode, output))
        if time.monotonic() - self._told_at > 1:  # the state is also a heartbeat
            state = self._running.state()
            self._told_at = time.monotonic()
            self._harness.send(("state", None if state == self._told else state))
            self._told = state

    @property
    def _running(self) -> LocalExecution:
        assert self._execution is not None
        return self._execution

    @property
    def _own_folders(self) -> dict[str, str]:
        sandbox = self._running.sandbox
        folders = {
            "<work>": sandbox.folder,
            "<launch>": sandbox.scratch,
            "<scratch>": self._workspace.scratch,
        }
        copied = sandbox.folder != self._workspace.project
        return {
            name: json.dumps(str(path))[1:-1]
            for name, path in folders.items()
            if copied or name != "<work>"
        }

    def _portable(self, event: listener.Event) -> listener.Event:
        """Return a `step` event in a form that the other nodes can run.

        It holds only the variables and files that the script changed, with placeholders for the
        folders that differ between nodes.
        """
        before = self._running.variables
        after = event["variables"]
        changes = {
            name: after.get(name)
            for name in {*before, *after}
            if before.get(name) != after.get(name)
        }
        files = {
            name: base64.b64encode(content).decode()
            for name, content in self.written(_SMALL_BYTES).items()
        }
        text = json.dumps([{**event["step"], "files": files}, changes])
        for mark, folder in self._own_folders.items():
            text = text.replace(folder, mark)
        return {"event": "step", "nodes": event["nodes"], "text": text}

    def step(self, number: int, text: str) -> None:
        for mark, folder in self._own_folders.items():
            text = text.replace(mark, folder)
        wanted, changes = json.loads(text)
        variables = {
            name: value
            for name, value in (self._running.variables | changes).items()
            if value is not None
        }
        description = self._running.sandbox.scratch / "tmp" / f"step{number}.json"
        description.write_text(json.dumps(wanted))
        self._steps[number] = self._running.spawn(
            [str(self._srun), step.OWN_SHARE, str(description)], variables
        )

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
        if self._is_first:
            self._running.start(variant, mode)
        else:
            self._running.prepare(variant, mode)

    def order(self, peer: int, order: str, fields: dict[str, Any]) -> None:
        connections = [connection for connection, number in self._peers.items() if number == peer]
        for connection in connections:
            connection.send(order, **fields)

    def state(self) -> ExecutionState:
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

    def changed_files(self) -> dict[str, str]:
        return self._running.changed_files()

    def survey(self) -> gpus.Survey:
        return gpus.survey()

    def stop(self) -> None:
        if self._execution:
            self._execution.stop()
        self._peers = {}
        self._steps = {}
        self._told = ExecutionState()

    def close(self) -> None:
        self.stop()
        if self._execution:
            self._execution.close()
        self._execution = None


if __name__ == "__main__":
    main(Path(sys.argv[1]))
