"""The journal: runs, and under each an ordered set of named JSON records. It knows nothing of what they hold."""

import contextlib
import fcntl
import hashlib
import sqlite3
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from outpace.errors import OutpaceError

FORMAT = 1
STATE = ".outpace"
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, kind TEXT NOT NULL, started_at REAL NOT NULL);
CREATE TABLE IF NOT EXISTS records (
    position INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs,
    name TEXT NOT NULL,
    key TEXT NOT NULL,
    sha256 TEXT NOT NULL,  -- of the JSON
    body BLOB NOT NULL,    -- the JSON, compressed by zlib
    UNIQUE (run, name, key)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
Model = TypeVar("Model", bound=BaseModel)


class DamagedRecord(OutpaceError):
    def __init__(self, name: str, key: str) -> None:
        super().__init__(
            f"The journal's record {name} {key}".strip() + " does not match its hash.",
            "Do not rely on this run; measure again.",
        )


@dataclass(frozen=True)
class Run:
    _database: sqlite3.Connection
    id: int
    started_at: float

    def put(self, name: str, record: BaseModel, key: str = "") -> None:
        body = record.model_dump_json().encode()
        self._database.execute(
            "INSERT INTO records (run, name, key, sha256, body) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (run, name, key) DO UPDATE SET sha256 = excluded.sha256, body = excluded.body",
            (self.id, name, key, hashlib.sha256(body).hexdigest(), zlib.compress(body, 1)),
        )

    def add(self, name: str, record: BaseModel) -> None:
        query = "SELECT count(*) FROM records WHERE run = ? AND name = ?"
        (count,) = self._database.execute(query, (self.id, name)).fetchone()
        self.put(name, record, key=str(count + 1))

    def get(self, name: str, kind: type[Model], key: str = "") -> Model | None:
        body = self.body(name, key)
        return None if body is None else kind.model_validate_json(body)

    def require(self, name: str, kind: type[Model], key: str = "") -> Model:
        record = self.get(name, kind, key)
        if record is None:
            raise DamagedRecord(name, key)
        return record

    def all(self, name: str, kind: type[Model]) -> list[Model]:
        query = "SELECT key, sha256, body FROM records WHERE run = ? AND name = ? ORDER BY position"
        rows = self._database.execute(query, (self.id, name)).fetchall()
        return [kind.model_validate_json(_unpacked(name, *row)) for row in rows]

    def keys(self, name: str) -> list[str]:
        query = "SELECT key FROM records WHERE run = ? AND name = ? ORDER BY position"
        return [key for (key,) in self._database.execute(query, (self.id, name))]

    def index(self) -> list[tuple[str, str]]:
        return list(self._database.execute("SELECT name, key FROM records WHERE run = ? ORDER BY position", (self.id,)))

    def digest(self, name: str, key: str) -> str | None:
        query = "SELECT sha256 FROM records WHERE run = ? AND name = ? AND key = ?"
        return next((digest for (digest,) in self._database.execute(query, (self.id, name, key))), None)

    def body(self, name: str, key: str) -> bytes | None:
        query = "SELECT sha256, body FROM records WHERE run = ? AND name = ? AND key = ?"
        row = self._database.execute(query, (self.id, name, key)).fetchone()
        return None if row is None else _unpacked(name, key, *row)


def _unpacked(name: str, key: str, digest: str, packed: bytes) -> bytes:
    with contextlib.suppress(zlib.error, TypeError):
        if hashlib.sha256(body := zlib.decompress(packed)).hexdigest() == digest:
            return body
    raise DamagedRecord(name, key)


@dataclass(frozen=True)
class Journal:
    _database: sqlite3.Connection

    def start(self, kind: str) -> Run:
        now = time.time()
        cursor = self._database.execute("INSERT INTO runs (kind, started_at) VALUES (?, ?)", (kind, now))
        return Run(self._database, cursor.lastrowid or 0, now)

    def latest(self, kind: str | None = None, holding: str = "setup") -> Run | None:
        """The newest run that has a record of that name."""
        return next(iter(self.runs(kind, holding)), None)

    def runs(self, kind: str | None = None, holding: str = "setup") -> list[Run]:
        """Newest first."""
        rows = self._database.execute(
            "SELECT id, started_at FROM runs WHERE kind = coalesce(?, kind) "
            "AND EXISTS (SELECT 1 FROM records WHERE run = runs.id AND name = ?) ORDER BY id DESC",
            (kind, holding),
        )
        return [Run(self._database, *row) for row in rows.fetchall()]


def is_busy(project: Path) -> bool:
    """Whether an Outpace is working in the folder."""
    try:
        with (project / STATE / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def open_journal(project: Path, exclusive: bool) -> Iterator[Journal]:
    """Whoever measures or applies holds the folder exclusively. Readers create nothing."""
    state = project / STATE
    path = state / "journal.sqlite"
    with contextlib.ExitStack() as stack:
        if exclusive:
            stack.enter_context(_locked(state))
        try:
            # Trials run side by side on threads, and each statement stands alone.
            name = path if exclusive or path.exists() else ":memory:"
            database = sqlite3.connect(
                name, timeout=60, isolation_level=None, check_same_thread=False, cached_statements=0
            )
            stack.callback(database.close)
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise OutpaceError(
                    f"The journal has format {version}, and this Outpace reads up to {FORMAT}.", "Upgrade Outpace."
                )
            if version == 0:
                database.executescript(_SCHEMA)
            yield Journal(database)
        except sqlite3.DatabaseError as error:
            raise OutpaceError(
                f"The journal {STATE}/{path.name} cannot be used: {error}.",
                "Make room if the disk is full, and go on with --resume. Otherwise move the file away to start afresh.",
            ) from None


@contextlib.contextmanager
def _locked(state: Path) -> Iterator[None]:
    try:
        state.mkdir(exist_ok=True)
        with (state / ".gitignore").open("a") as ignored:
            ignored.write("" if ignored.tell() else "*\n")
        lock = (state / "lock").open("w")
    except OSError as error:
        step = "Run in a folder that you own, on a disk with room."
        raise OutpaceError(f"Cannot write to {state}: {error.strerror}.", step) from None
    with lock:
        for _ in range(3):  # `is_busy` holds it for a moment
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        else:
            raise OutpaceError("Another Outpace is working in this folder.", "Wait for it, or stop it.")
        yield
