"""One run in one file of JSON Lines: a header, the run's entries, and a last line with their count."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ._codec import dumps
from ._database import Entry, JournalError, in_memory, insert

EXPORT_VERSION = 1
_MAGIC = b'{"cellbus_export":'
_MAX_LINE_BYTES = 256 << 20


def is_export(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC) + 3).removeprefix(b"\xef\xbb\xbf").startswith(_MAGIC)


def export_lines(run_id: str, entries: Iterable[Entry]) -> Iterator[str]:
    yield dumps({"cellbus_export": EXPORT_VERSION, "run": run_id}) + "\n"
    count = 0
    for count, (_, seq, time, call_id, kind, data, detail) in enumerate(entries, 1):  # noqa: B007
        head = dumps({"seq": seq, "time": time, "call_id": call_id, "type": kind})[:-1]
        yield f'{head},"data":{data},"detail":{detail or "null"}}}\n'
    yield dumps({"entries": count}) + "\n"


def load_export(path: Path) -> sqlite3.Connection:
    """Return a journal in memory that holds the export's run."""
    row = TypeAdapter(
        tuple[str, int, float, str | None, str, dict[str, Any], dict[str, Any] | None]
    )
    entries: list[Entry] = []
    with path.open("rb") as file:
        lines = (
            json.loads(line)
            for line in iter(lambda: file.readline(_MAX_LINE_BYTES), b"")
            if line.strip()
        )
        try:
            header = next(lines)
            if header["cellbus_export"] != EXPORT_VERSION:
                raise JournalError(f"{path} is an export of a newer cellbus. Upgrade to read it.")
            for line in lines:
                if line.keys() == {"entries"} and line["entries"] == len(entries):
                    if not header["run"].isalnum() or entries[0].type != "run.started":
                        break
                    db = in_memory()
                    insert(db, entries, writer="")
                    return db
                fields = (line[key] for key in Entry._fields[1:])
                *head, data, detail = row.validate_python((header["run"], *fields))
                entries.append(
                    Entry._make([*head, dumps(data), None if detail is None else dumps(detail)])
                )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
    end = (
        f"event {entries[-1].seq} ({entries[-1].type}), on line {len(entries) + 1}"
        if entries
        else "its header"
    )
    raise JournalError(f"The export {path} is cut off or damaged. It is whole up to {end}.")
