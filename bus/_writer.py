"""Writing to a journal, and closing the runs of writers that died. All of this blocks."""

import contextlib
import fcntl
import json
import os
import time
from itertools import chain
from pathlib import Path

from ._codec import dumps, encode
from ._database import connect, explained, transaction
from ._messages import CallFinished, Event, RunFinished
from ._records import Entry, Records, is_alive, lease_path

# `executemany` retakes the GIL for each row, which is 40 times slower beside a busy event loop.
_ROWS_PER_INSERT = 4000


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
            self._insert(entries)

    def _insert(self, entries: list[Entry]) -> None:
        for start in range(0, len(entries), _ROWS_PER_INSERT):
            rows = entries[start : start + _ROWS_PER_INSERT]
            slots = ",".join(["(?,?,?,?,?,?,?)"] * len(rows))
            self._db.execute(f"INSERT INTO entries VALUES {slots}", [*chain.from_iterable(rows)])
        for entry in entries:
            if entry.detail is None or entry.call_id is not None:
                continue
            data = json.loads(entry.data)
            if entry.type == "run.started":
                self._db.execute(
                    "INSERT INTO runs VALUES (?, ?, NULL, 'running', ?, ?)",
                    (entry.run_id, entry.time, dumps(data["tags"]), self._id),
                )
            elif entry.type == "run.finished":
                self._db.execute(
                    "UPDATE runs SET ended = ?, status = ? WHERE id = ?",
                    (entry.time, data["status"], entry.run_id),
                )

    def _recover(self) -> None:
        with transaction(self._db):
            query = "SELECT id, writer FROM runs WHERE status = 'running'"
            for run_id, writer in self._db.execute(query).fetchall():
                if not is_alive(self._path, writer):
                    self._insert(self._missing_ends(run_id))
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
                    status="uncertain" if call.dispatched else "cancelled",
                    elapsed_s=last_seen - call.started,
                    error="The host died before this call ended.",
                )
                ends.append((call.call_id, end))
        ends.append((None, RunFinished(status="crashed")))
        detail = dumps({"recovered_at": time.time()})
        return [
            Entry(run_id, n, last_seen, call_id, end.__type_name__, dumps(encode(end)), detail)
            for n, (call_id, end) in enumerate(ends, seq + 1)
        ]
