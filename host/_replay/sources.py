"""Finding a recorded run, and copying one: for a fork, an import or an export. All of this blocks."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from cellbus.bus import (
    Blob,
    CallRecord,
    Entry,
    JournalError,
    Records,
    RunRecord,
    Sharer,
    decode,
    digest,
    dumps,
    read_journal,
    restore,
)
from cellbus.bus._journal.database import in_memory, insert

from .._config.settings import Config


@attrs.frozen
class Source:
    records: Records
    run: RunRecord

    @property
    def is_export(self) -> bool:
        return not self.records.db.execute("PRAGMA database_list").fetchone()[2]


@contextlib.contextmanager
def open_source(run: str | os.PathLike[str], config: Config) -> Iterator[Source]:
    """`run` is an id, a unique prefix, "last", or the path of an export."""
    name = os.fspath(run)
    is_file = not name.isalnum() or not isinstance(run, str)
    if (path := Path(name) if is_file else config.journal_path) is None:
        raise JournalError("The journal is turned off. Name one with --journal.")
    with read_journal(path) as records:
        yield Source(records, records.find_run("last" if is_file else name))


@attrs.frozen
class RecordedRun:
    """All that playing a run again needs."""

    run: RunRecord
    inputs: dict[str, Any]
    calls: dict[str, CallRecord]
    last_seq: int

    @classmethod
    def read(cls, records: Records, run: RunRecord) -> "RecordedRun":
        last_seq = records.last_seq(
            run.id
        )  # First, so that a claim notices anything written since.
        return cls(
            run, records.inputs(run.id), records.checking_blobs().calls(run.id, lazy=True), last_seq
        )

    def settings(self, plugin: str) -> dict[str, Any] | None:
        found: dict[str, Any] | None = decode(self.inputs.get("settings", {}).get(plugin))
        return found


@attrs.frozen
class Copy:
    """A run's entries on their way into a journal, and the blobs that they refer to."""

    entries: list[Entry]
    blobs: set[Blob]

    @classmethod
    def of(cls, entries: Iterable[Entry], source: Source) -> "Copy":
        listed = list(entries)
        return cls(listed, source.records.blobs_in(listed))

    @contextlib.contextmanager
    def as_records(self, path: Path) -> Iterator[Records]:
        by_digest = {blob.digest: blob for blob in self.blobs}
        with contextlib.closing(in_memory()) as db:
            insert(db, self.entries, writer="")
            yield Records(path, db, lambda digest, size: by_digest[digest])


def rewritten(
    source: Source,
    run_id: str,
    *,
    keep: Callable[[Entry], bool] = lambda entry: True,
    scrub: Callable[[Any], Any] | None = None,
) -> Iterator[Entry]:
    """A run's entries under this id, numbered anew. Requests that were scrubbed get new digests."""
    requests: dict[str, Any] = {}
    sharer, seq = Sharer(), 0
    for entry in source.records.entries(source.run.id):
        data = json.loads(entry.data)
        detail = source.records.parse(entry.detail or "null", lazy=True)
        if scrub is not None:
            data, detail = scrub(data), scrub(detail)
        call_id = entry.call_id if entry.type == "call.started" and detail else None
        if call_id is not None:
            restore(detail, requests, call_id)
        if not keep(entry):
            continue
        if call_id is not None and scrub is not None:
            prefix = "guard " if detail.get("by_guard") else ""
            detail["digest"] = prefix + digest(detail["request_type"], decode(detail["request"]))
        if call_id is not None:
            detail = sharer.shorten(call_id, detail)
        seq += entry.type != "call.dispatched"
        stored = None if detail is None else dumps(detail)
        yield entry._replace(run_id=run_id, seq=seq, data=dumps(data), detail=stored)


def forked(source: Source, at: CallRecord, run_id: str) -> list[Entry]:
    """A new run that ends where this call has just started.

    Calls that were then in flight beside it keep their recorded ends, so they are not made twice.
    """
    calls = source.records.calls(source.run.id, lazy=True)
    path = {at.call_id}
    for call in reversed(calls.values()):
        if call.call_id in path and call.parent_id:
            path.add(call.parent_id)
    whole: set[str | None] = set()
    for call in calls.values():
        beside = (
            call.start_seq < at.start_seq and call.replay == "recorded" and call.call_id not in path
        )
        if beside or call.parent_id in whole:
            whole.add(call.call_id)

    def keep(entry: Entry) -> bool:
        if entry.call_id == at.call_id:
            return entry.type == "call.started" and entry.seq == at.start_seq
        if entry.call_id is None:
            return entry.seq == 1
        return entry.seq < at.start_seq or entry.call_id in whole

    first, *rest = rewritten(source, run_id, keep=keep)
    started = json.loads(first.data) | {"origin": source.run.id, "forked_at": at.call_id}
    return [first._replace(data=dumps(started)), *rest]
