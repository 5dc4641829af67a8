"""The daemon's jobs in SQLite."""

import sqlite3
from pathlib import Path

import msgspec

from tailrace.core.errors import InputError
from tailrace.web.records import Job, NotFoundError

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT NOT NULL, ended_at REAL, entry TEXT NOT NULL
);
CREATE INDEX jobs_by_state ON jobs (state);
CREATE INDEX jobs_by_end ON jobs (ended_at);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class JobEntry(msgspec.Struct):
    """A job, and what only the daemon needs to know of it."""

    job: Job
    signalled_at: float | None = None
    """When its process was asked to stop."""
    losses: int = 0
    """How often its process was killed since the job last made progress."""
    version_at_loss: int = -1


class JobStore:
    """Reads and writes job entries in SQLite. Only one thread may use it at a time."""

    def __init__(self, path: Path) -> None:
        try:
            self._database = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
            (found,) = self._database.execute("PRAGMA user_version").fetchone()
            if found == 0:
                self._database.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot open {path}: {error}") from None
        if found > FORMAT:
            raise InputError(f"{path} has format {found}; upgrade Tailrace to read it")

    def next_id(self) -> int:
        """Returns an id that no job has had, not even one that was removed."""
        last = self._database.execute("SELECT seq FROM sqlite_sequence").fetchone()
        return int(last[0]) + 1 if last else 1

    def put(self, entry: JobEntry) -> None:
        row = entry.job.id, entry.job.state, entry.job.ended_at, msgspec.json.encode(entry).decode()
        self._database.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?)", row)

    def remove(self, id: int) -> None:
        self._database.execute("DELETE FROM jobs WHERE id = ?", (id,))

    def get(self, id: int) -> JobEntry:
        for entry in self._select("id = ?", id):
            return entry
        raise NotFoundError(f"there is no job {id}; `tailrace jobs` lists them")

    def active(self) -> list[JobEntry]:
        """Returns the jobs that have not ended, oldest first."""
        return self._select("state IN ('queued', 'running', 'cancelling') ORDER BY id")

    def ended(self, limit: int) -> list[JobEntry]:
        """Returns the jobs that ended last, latest first."""
        return self._select("ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?", limit)

    def search(self, text: str, offset: int, limit: int) -> tuple[list[JobEntry], int]:
        """Returns a page of the jobs with that id or state, or with `text` in their name, and
        their number. Those that run come first, and then the newest."""
        name = "lower(json_extract(entry, '$.job.name'))"
        matches = f"?1 IN ('', state, CAST(id AS TEXT)) OR instr({name}, lower(?1))"
        (total,) = self._database.execute(
            f"SELECT count(*) FROM jobs WHERE {matches}", (text,)
        ).fetchone()
        order = "ORDER BY state IN ('running', 'cancelling') DESC, id DESC LIMIT ?2 OFFSET ?3"
        # Only the ids are sorted, since an entry has several kilobytes.
        ids = self._database.execute(
            f"SELECT id FROM jobs WHERE {matches} {order}", (text, limit, offset)
        )
        return [self.get(id) for (id,) in ids.fetchall()], total

    def sharing(self, folder: str) -> list[Job]:
        """Returns the jobs whose run directory is `folder`, or is in it."""
        entries = self._select(
            "instr(json_extract(entry, '$.job.run_dir') || '/', ?) = 1", f"{folder}/"
        )
        return [entry.job for entry in entries]

    def counts(self) -> dict[str, int]:
        return dict(self._database.execute("SELECT state, count(*) FROM jobs GROUP BY state"))

    def close(self) -> None:
        self._database.close()

    def _select(self, condition: str, *values: int | str) -> list[JobEntry]:
        rows = self._database.execute(f"SELECT entry FROM jobs WHERE {condition}", values)
        return [msgspec.json.decode(text, type=JobEntry) for (text,) in rows]
