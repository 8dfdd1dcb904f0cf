"""Writing to a journal, and closing the runs of writers that died. All of this blocks."""

import contextlib
import fcntl
import os
from pathlib import Path

from ._codec import dumps, encode
from ._database import Entry, JournalError, connect, explained, insert, transaction
from ._messages import CallFinished, Event, RunFinished
from ._records import Records, is_alive, lease_path


class Writer:
    def __init__(self, path: Path) -> None:
        self._path, self._id = path, os.urandom(6).hex()
        self.real_path = path.resolve()
        with contextlib.ExitStack() as stack, explained(path):
            self._db = stack.enter_context(contextlib.closing(connect(path, write=True)))
            lease = lease_path(path, self._id)
            fcntl.flock(stack.enter_context(lease.open("wb")), fcntl.LOCK_EX)
            stack.callback(lease.unlink, missing_ok=True)
            self.records = Records(path, self._db)
            self._recover()
            self.close = stack.pop_all().close

    def write(self, entries: list[Entry]) -> None:
        """Commit these entries, durably, all or none."""
        with explained(self._path), transaction(self._db):
            insert(self._db, entries, self._id)

    def claim(self, run_id: str, last_seq: int) -> None:
        """Become the one writer of a run that is as it was when it was read."""
        with explained(self._path), transaction(self._db):
            status = self.records.find_run(run_id).status
            if status == "running" or self.records.last_seq(run_id) != last_seq:
                raise JournalError(f"Run {run_id} is being run by another process.")
            query = "UPDATE runs SET status = 'running', writer = ? WHERE id = ?"
            self._db.execute(query, (self._id, run_id))

    def release(self, run_id: str, status: str) -> None:
        """Give up a claim under which nothing was written."""
        with explained(self._path):
            self._db.execute("UPDATE runs SET status = ? WHERE id = ?", (status, run_id))

    def delete(self, run_ids: list[str]) -> list[str]:
        """Remove those of these runs that are not running, and return their ids."""
        with explained(self._path), transaction(self._db):
            query = "DELETE FROM runs WHERE id = ? AND status != 'running'"
            gone = [id for id in run_ids if self._db.execute(query, (id,)).rowcount]
            self._db.executemany("DELETE FROM entries WHERE run_id = ?", zip(gone))
        with explained(self._path):
            self._db.execute("VACUUM")
        return gone

    def _recover(self) -> None:
        with transaction(self._db):
            query = "SELECT id, writer FROM runs WHERE status = 'running'"
            for run_id, writer in self._db.execute(query).fetchall():
                if not is_alive(self._path, writer):
                    insert(self._db, self._missing_ends(run_id), self._id)
                    if writer.isalnum():
                        lease_path(self._path, writer).unlink(missing_ok=True)

    def _missing_ends(self, run_id: str) -> list[Entry]:
        seq, last_seen = self._db.execute(
            "SELECT max(seq), time FROM entries WHERE run_id = ?", (run_id,)
        ).fetchone()
        ends: list[tuple[str | None, Event]] = []
        for call in reversed(self.records.calls(run_id).values()):
            if call.status == "running":
                end = CallFinished(
                    call_id=call.call_id,
                    parent_id=call.parent_id,
                    kind=call.kind,
                    name=call.name,
                    status="uncertain"
                    if call.dispatched and call.replay == "recorded"
                    else "cancelled",
                    elapsed_s=last_seen - call.started,
                    error="The host died before this call ended.",
                )
                ends.append((call.call_id, end))
        ends.append((None, RunFinished(status="crashed")))
        detail = dumps({"recovered": True})
        return [
            Entry(run_id, n, last_seen, call_id, end.__type_name__, dumps(encode(end)), detail)
            for n, (call_id, end) in enumerate(ends, seq + 1)
        ]
