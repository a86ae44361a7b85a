"""One running job, which the harness steers from gate to gate.

Every rank stops after its first update, and then after whichever update it is sent to.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

from outpace.job.variant import Variant
from outpace.run import processes
from outpace.run.failure import FATAL, Cause, LaunchFailed
from outpace.run.listener import Connection, Event, Listener
from outpace.run.spawn import Mode, build_sandbox, spawn
from outpace.run.workspace import Workspace
from outpace.units import count, duration

_TAIL_BYTES = 32 << 10
_IDLE_SECONDS = 60.0
_SECONDS_AFTER_FATAL = 20.0


@dataclass(frozen=True)
class Limits:
    silence_seconds: float
    """The longest that a job may work without an update."""
    deadline: float = float("inf")
    """On the monotonic clock."""


@dataclass(frozen=True)
class Gate:
    seconds: float
    """Since the last gate, by the harness's clock."""
    inside_seconds: float
    compiles: int


@dataclass
class Rank:
    connection: Connection
    facts: Event
    description: Event = field(default_factory=dict)
    epilogue: Event = field(default_factory=dict)
    updates: list[Event] = field(default_factory=list)
    reply: Event | None = None


class Launch(contextlib.AbstractContextManager["Launch"]):
    def __init__(self, workspace: Workspace, variant: Variant, mode: Mode, limits: Limits) -> None:
        self._workspace = workspace
        self._project = workspace.project
        self._limits = limits
        request = workspace.new_request()
        self._tag = f"{workspace.tag}{request.scratch.name}."
        self._sandbox = build_sandbox(workspace, request, variant)
        self._start(variant, mode)

    def __exit__(self, *_: object) -> None:
        self._stop()
        processes.remove_tree(self._sandbox.scratch)

    def restart(self, variant: Variant, mode: Mode) -> None:
        """Start again in the same workspace, where the files that the job wrote still are."""
        self._stop()
        self._start(variant, mode)

    def _start(self, variant: Variant, mode: Mode) -> None:
        self.update = 0
        self._variant_key = variant.key
        self.ranks: list[Rank] = []
        self._notes: dict[str, str] = {}
        self._tail = b""
        self._lost_rank_at: float | None = None
        self._family: list[psutil.Process] = []
        self._listener = Listener(self._sandbox.scratch)
        self._process = spawn(self._workspace, self._sandbox, variant, mode, self._listener, self._tag)
        self._started_at = time.perf_counter()
        self._reader = threading.Thread(target=self._keep_tail, args=[self._process.stdout], daemon=True)
        self._reader.start()

    def _stop(self) -> None:
        processes.send(self._processes(), signal.SIGKILL)
        self._process.wait()
        processes.reap(self._tag)
        self._listener.close()

    def advance(self, until: int) -> Gate:
        """Run to the end of update `until`. The first call waits for update 1."""
        assert until > self.update and (self.update or until == 1)
        started = time.perf_counter() if self.update else self._started_at
        replies = self._exchange("advance", until=until)
        self.update = until
        return Gate(
            seconds=time.perf_counter() - started - min(reply["held_seconds"] for reply in replies),
            inside_seconds=max(reply["seconds"] for reply in replies),
            compiles=sum(reply["compiles"] for reply in replies),
        )

    def ask(self, order: str, **fields: Any) -> list[Event]:
        """Each rank's answer, while they stay at the gate."""
        return self._exchange(order, **fields)

    def freeze(self) -> None:
        """Only at a gate: a rank frozen inside a collective would time out."""
        processes.send(self._family, signal.SIGSTOP)  # at once, or loader workers would get ahead
        self._family = self._processes()
        processes.send(self._family, signal.SIGSTOP)

    def thaw(self) -> None:
        processes.send(self._family, signal.SIGCONT)

    def sources(self) -> dict[str, bool]:
        """The project's modules that were imported, and whether each came from the workspace."""
        found = {}
        for path in {Path(path) for rank in self.ranks for path in rank.facts["sources"]}:
            inside = path.is_relative_to(self._sandbox.folder)
            found[path.relative_to(self._sandbox.folder if inside else self._project).as_posix()] = inside
        return found

    @property
    def temporary_folder(self) -> Path:
        """The job's `TMPDIR`."""
        return self._sandbox.scratch / "tmp"

    def _processes(self) -> list[psutil.Process]:
        alive = [psutil.Process(self._process.pid)] if self._process.poll() is None else []
        return processes.with_descendants([*alive, *processes.tagged(self._tag)])

    def _keep_tail(self, output: IO[bytes]) -> None:
        with output:
            while chunk := output.read1(1 << 16):  # type: ignore[attr-defined]
                self._tail = (self._tail + chunk)[-_TAIL_BYTES:]

    def _exchange(self, order: str, **fields: Any) -> list[Event]:
        for rank in self.ranks:
            rank.reply = None
            rank.connection.send(order, **fields)
        watchdog = _Watchdog(self._processes, self._limits.silence_seconds)
        while not self._all_replied():
            events = list(self._listener.poll(0.25))
            for connection, event in events:
                self._receive(connection, dict(event))
            if any(event["event"] == "update" for _, event in events):
                watchdog.progressed()
            elif not events:
                self._check_health(watchdog)
        return [rank.reply for rank in self.ranks if rank.reply is not None]

    def _all_replied(self) -> bool:
        present = bool(self.ranks) and len(self.ranks) == self.ranks[0].facts["ranks"]
        return present and all(rank.reply is not None for rank in self.ranks)

    def _receive(self, connection: Connection, event: Event) -> None:
        kind = event.pop("event")
        rank = next((rank for rank in self.ranks if rank.connection is connection), None)
        if kind == "note":
            self._notes[event["what"]] = event["detail"]
        elif kind == "hold":  # it ends when the harness turns to this launch
            connection.send("advance")
        elif kind == "rank":
            if any(other.facts["rank"] == event["rank"] for other in self.ranks):
                raise self._failure("probe", "trains in several processes that share no process group")
            self.ranks = sorted([*self.ranks, Rank(connection, event)], key=lambda rank: rank.facts["rank"])
        elif rank and kind == "closed":
            self._lost_rank_at = self._lost_rank_at or time.monotonic()
        elif rank and kind in ("description", "epilogue"):
            setattr(rank, kind, event)
        elif rank and kind == "update":
            rank.updates.append(event)
        elif rank:
            rank.reply = event

    def _check_health(self, watchdog: "_Watchdog") -> None:
        if "fault" in self._notes:
            self._tail = self._notes["fault"].encode()
            raise self._failure("probe", "does something that the probe cannot follow")
        if self._process.poll() is not None:
            self._reader.join(1)
            if status := self._process.returncode:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise self._failure("crashed", how)
            done = self._updates_done()
            raise self._failure("ended", f"ended after {count(done, 'update')}" if done else "ended with no update")
        if self._lost_rank_at and time.monotonic() - self._lost_rank_at > _SECONDS_AFTER_FATAL:
            # A script may go on after its training has ended well.
            cause: Cause = "crashed" if "Traceback" in self.output() or FATAL.search(self.output()) else "ended"
            raise self._failure(cause, "lost its training process")
        if time.monotonic() > self._limits.deadline:
            raise self._failure(
                "out_of_time", f"had made {count(self._updates_done(), 'update')} when the time ran out"
            )
        if problem := watchdog.problem(self._tail):
            raise self._failure("hung", problem)

    def _updates_done(self) -> int:
        return max(self.update, min((len(rank.updates) for rank in self.ranks), default=0))

    def output(self) -> str:
        return self._tail.decode(errors="replace").replace(str(self._sandbox.folder), str(self._project))

    def _failure(self, cause: Cause, detail: str) -> LaunchFailed:
        failure = LaunchFailed(cause, detail, self.output(), frozenset(self._notes), self._updates_done())
        failure.variant_key = self._variant_key
        return failure


class _Watchdog:
    """Tells a hung job from a slow one. It looks seldom, because it runs during timed turns too."""

    def __init__(self, family: Callable[[], list[psutil.Process]], silence_seconds: float) -> None:
        self._family = family
        self._silence_seconds = silence_seconds
        self.progressed()

    def progressed(self) -> None:
        self._progress_at = self._active_at = self._looked_at = time.monotonic()
        self._activity = (0.0, 0)

    def problem(self, tail: bytes) -> str | None:
        now = time.monotonic()
        if now - self._progress_at > self._silence_seconds:
            return f"made no update for {duration(self._silence_seconds)}"
        if now - self._looked_at < 10:
            return None
        seconds, moved = activity = processes.activity(self._family())
        if abs(seconds - self._activity[0]) > 0.02 * (now - self._looked_at) or abs(moved - self._activity[1]) > 1e5:
            self._active_at = now
        self._activity, self._looked_at = activity, now
        if now - self._active_at >= _IDLE_SECONDS:
            return f"hangs: it has used no processor and moved no data for {duration(_IDLE_SECONDS)}"
        output = tail.decode(errors="replace")
        stuck = "Traceback" in output or now - self._active_at >= _SECONDS_AFTER_FATAL  # a collective waits busily
        if stuck and now - self._progress_at > _SECONDS_AFTER_FATAL and (fatal := FATAL.search(output[-2000:])):
            return f'made no progress after printing "{fatal[0]}"'
        return None
