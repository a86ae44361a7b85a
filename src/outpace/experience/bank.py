"""The experience bank: every study that this user ran or imported, in one SQLite file."""

import contextlib
import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import platformdirs
from pydantic import ValidationError

from outpace.errors import OutpaceError
from outpace.experience.retrieval import Entry
from outpace.experience.study import JobProfile, Study

FORMAT = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS studies (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    added_at REAL NOT NULL,
    trials INTEGER NOT NULL,
    profile TEXT NOT NULL,  -- JSON
    keys TEXT NOT NULL,     -- JSON: the mechanisms in its records
    body BLOB NOT NULL      -- the whole study's JSON, compressed by zlib
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class Listing:
    id: str
    name: str
    added_at: float
    trials: int
    profile: JobProfile


@dataclass(frozen=True)
class Bank:
    _database: sqlite3.Connection

    def put(self, studies: Sequence[Study]) -> None:
        """Store the studies in one transaction. A study replaces any other with its id."""
        rows = [
            (
                study.id,
                study.name,
                time.time(),
                len(study.records),
                study.profile.model_dump_json(),
                json.dumps(study.keys),
                zlib.compress(study.model_dump_json(exclude_defaults=True).encode()),
            )
            for study in studies
        ]
        with self._database:
            self._database.executemany(
                "INSERT OR REPLACE INTO studies VALUES (?, ?, ?, ?, ?, ?, ?)", rows
            )

    def listings(self) -> list[Listing]:
        rows = self._database.execute(
            "SELECT id, name, added_at, trials, profile FROM studies ORDER BY added_at, name"
        )
        return [
            Listing(study_id, name, added_at, trials, JobProfile.model_validate_json(profile))
            for study_id, name, added_at, trials, profile in rows
        ]

    def named(self, word: str) -> list[str]:
        """Return the ids of the studies named `word`, or else the one id that begins with it."""
        found = self.listings()
        if named := [listing.id for listing in found if listing.name.casefold() == word.casefold()]:
            return named
        begun = [listing.id for listing in found if word and listing.id.startswith(word.lower())]
        if len(begun) != 1:
            raise OutpaceError(
                f"{len(begun)} ids begin with {word!r}."
                if begun
                else f"The bank has no study {word!r}.",
                "Give a name or an id from `outpace experience list`.",
            )
        return begun

    def study(self, study_id: str) -> Study:
        (body,) = self._database.execute(
            "SELECT body FROM studies WHERE id = ?", (study_id,)
        ).fetchone()
        return Study.model_validate_json(zlib.decompress(body))

    def entries(self, but: str = "") -> list[Entry]:
        """Return an entry for each study except `but`, newest first so that those win ties."""
        rows = self._database.execute(
            "SELECT id, profile, keys FROM studies WHERE id != ? ORDER BY added_at DESC", [but]
        )
        return [
            # Validating thousands of profiles would take longer than choosing a trial.
            Entry(
                JobProfile.model_construct(**json.loads(profile)),
                json.loads(keys),
                partial(self.study, study_id),
            )
            for study_id, profile, keys in rows
        ]

    def forget(self, ids: Sequence[str]) -> None:
        self._database.execute("PRAGMA secure_delete = ON")
        with self._database:
            self._database.executemany(
                "DELETE FROM studies WHERE id = ?", [(study_id,) for study_id in ids]
            )


def home() -> Path:
    chosen = os.environ.get("OUTPACE_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_data_path("outpace")


def location() -> Path:
    return home() / "experience.sqlite"


@contextlib.contextmanager
def open_bank(write: bool = False) -> Iterator[Bank]:
    """Open the user's bank. Without `write`, a missing bank is empty and is not created."""
    path = location()
    try:
        if write:
            path.parent.mkdir(parents=True, exist_ok=True)
        target = path if write or path.exists() else ":memory:"
        with contextlib.closing(sqlite3.connect(target, timeout=30)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise OutpaceError(
                    f"The experience bank has format {version}, "
                    f"and this Outpace reads up to {FORMAT}.",
                    "Upgrade Outpace.",
                )
            if version == 0:
                database.executescript(_SCHEMA)
            yield Bank(database)
    except (sqlite3.Error, OSError, zlib.error, json.JSONDecodeError, ValidationError) as error:
        raise OutpaceError(
            f"The experience bank {path} cannot be used: {str(error).splitlines()[0]}.",
            "Move the file away to start afresh, or set OUTPACE_HOME to a folder that you own.",
        ) from None
