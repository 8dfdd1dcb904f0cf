"""Reading a journal. All of this blocks, and none of it writes."""

import contextlib
import fcntl
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from ._database import JournalError, connect, explained

DISPATCHED = "call.dispatched"


class Entry(NamedTuple):
    """One row. It is an event, or the mark that a call was handed to its handler."""

    run_id: str | None
    seq: int
    time: float
    call_id: str | None
    type: str
    data: str
    detail: str | None


@attrs.frozen
class RunRecord:
    id: str
    started: float
    ended: float | None
    status: str
    tags: dict[str, str]


@attrs.define
class CallRecord:
    """A call as the journal has it. `request`, `reply` and `partial` are still encoded."""

    call_id: str
    parent_id: str | None
    kind: str
    name: str
    summary: str
    started: float
    request_type: str
    request: Any
    digest: str
    dispatched: bool = False
    status: str = "running"
    elapsed_s: float | None = None
    error: str | None = None
    reply: Any = None
    partial: Any = None
    charges: dict[str, float] = attrs.Factory(dict)


def lease_path(journal: Path, writer: str) -> Path:
    """The file that a writer keeps locked, so that others can tell when it has died."""
    journal = journal.resolve()
    return journal.with_name(f"{journal.name}-writer-{writer}")


def is_alive(journal: Path, writer: str) -> bool:
    if not writer.isalnum():
        return False
    try:
        with lease_path(journal, writer).open("rb") as lease:
            fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@attrs.frozen
class Records:
    """Queries on an open journal."""

    path: Path
    db: sqlite3.Connection

    def runs(self, *, prefix: str = "", limit: int = -1) -> list[RunRecord]:
        """Runs, the newest first. One whose process died is "crashed"."""
        rows = self.db.execute(
            "SELECT id, started, ended, status, tags, writer FROM runs"
            " WHERE substr(id, 1, ?) = ? ORDER BY rowid DESC LIMIT ?",
            (len(prefix), prefix, limit),
        )
        found = []
        for id, started, ended, status, tags, writer in rows:
            if status == "running" and not is_alive(self.path, writer):
                status = "crashed"
            found.append(RunRecord(id, started, ended, status, json.loads(tags)))
        return found

    def find_run(self, wanted: str) -> RunRecord:
        """The run with this id or unique prefix, or the newest for "last"."""
        found = self.runs(limit=1) if wanted == "last" else self.runs(prefix=wanted, limit=10)
        if len(found) == 1:
            return found[0]
        candidates = ", ".join(run.id for run in found or self.runs(limit=5))
        if found:
            raise JournalError(f"More than one run starts with {wanted!r}: {candidates}.")
        if not candidates:
            raise JournalError(f"The journal {self.path} holds no runs yet.")
        raise JournalError(f"No run {wanted!r} in {self.path}. The latest are: {candidates}.")

    def entries(self, run_id: str, *, after: int = 0) -> Iterator[Entry]:
        rows = self.db.execute(
            "SELECT * FROM entries WHERE run_id = ? AND seq > ? ORDER BY seq, rowid",
            (run_id, after),
        )
        with contextlib.closing(rows):
            yield from map(Entry._make, rows)

    def events(self, run_id: str, *, after: int = 0) -> Iterator[Entry]:
        return (each for each in self.entries(run_id, after=after) if each.type != DISPATCHED)

    def first_call(self, run_id: str) -> dict[str, Any]:
        """The fields of the run's first `CallStarted`, if it has one."""
        query = "SELECT data FROM entries WHERE run_id = ? AND type = 'call.started' ORDER BY seq"
        row = self.db.execute(f"{query} LIMIT 1", (run_id,)).fetchone()
        return dict(json.loads(row[0])) if row else {}

    def calls(self, run_id: str) -> dict[str, CallRecord]:
        """A run's calls by id, in the order in which they started."""
        calls: dict[str, CallRecord] = {}
        for entry in self.entries(run_id):
            if entry.call_id is None or entry.detail is None:
                continue  # Only the door writes a detail, so no plugin's event passes for a call.
            data, detail = json.loads(entry.data), json.loads(entry.detail)
            if entry.type == "call.started":
                calls[entry.call_id] = CallRecord(**data, **detail, started=entry.time)
            elif entry.type == DISPATCHED:
                calls[entry.call_id].dispatched = True
            elif entry.type == "call.finished":
                call = calls[entry.call_id]
                call.status, call.error = data["status"], data["error"]
                call.elapsed_s = data["elapsed_s"]
                call.reply, call.partial = detail.get("reply"), detail.get("partial")
                call.charges = detail.get("charges", {})
        return calls


@contextlib.contextmanager
def read_journal(path: str | os.PathLike[str]) -> Iterator[Records]:
    """Open a journal for reading, also while others write to it. This blocks."""
    path = Path(path)
    with contextlib.closing(connect(path, write=False)) as db, explained(path):
        yield Records(path, db)
