"""The timeline: its page, and the data that the page asks for. All of this blocks."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import attrs

from cellbus.bus import CallRecord, Records, RunRecord, Sharer, dumps

_DRAWN = ("call.started", "call.finished", "cell.failed")
_MAX_EVENTS_OF_A_CALL = 500


def run_row(records: Records, run: RunRecord) -> dict[str, Any]:
    first, inputs = records.first_call(run.id), records.inputs(run.id)
    title = " ".join(filter(None, (first.get(key) for key in ("kind", "name", "summary"))))
    fork = {key: inputs.get(key) for key in ("origin", "forked_at")}
    return {"run": run.id, **attrs.asdict(run), "title": title, **fork}


def timeline(records: Records, run: RunRecord, after: int = 0) -> str:
    """JSON of what the waterfall draws. The events are passed on as they are stored, unparsed."""
    last_seq = records.last_seq(run.id)
    rows = records.db.execute(
        "SELECT json_array(time, type, call_id), data FROM entries"
        " WHERE run_id = ? AND seq > ? AND seq <= ? AND type IN (?, ?, ?) ORDER BY seq",
        (run.id, after, last_seq, *_DRAWN),
    )
    events = ",".join(f"{head[:-1]},{data}]" for head, data in rows)
    return f'{{"run":{dumps(run_row(records, run))},"seq":{last_seq},"events":[{events}]}}'


def call_in_full(records: Records, run_id: str, call: CallRecord) -> dict[str, Any]:
    rows = records.db.execute(
        "SELECT type, data FROM entries WHERE run_id = ? AND call_id = ? AND detail IS NULL"
        " AND type NOT IN ('cell.printed', 'text.streamed') ORDER BY seq LIMIT ?",
        (run_id, call.call_id, _MAX_EVENTS_OF_A_CALL),
    )
    events = [{"type": kind, "data": records.parse(data)} for kind, data in rows]
    if call.status == "running":
        query = (
            "SELECT data FROM entries WHERE run_id = ? AND call_id = ?"
            " AND type = 'cell.printed' ORDER BY seq"
        )
        printed = "".join(
            json.loads(data)["text"]
            for (data,) in records.db.execute(query, (run_id, call.call_id))
        )
        call = attrs.evolve(call, partial={"stdout": printed} if printed else None)
    return attrs.asdict(call, recurse=False) | {"events": events}


def search(records: Records, run_id: str, text: str) -> list[str]:
    """The calls whose request, result or events hold this text."""
    rows = records.db.execute(
        "SELECT DISTINCT call_id FROM entries WHERE run_id = :run AND call_id IS NOT NULL"
        # Of a call's end only its error counts, or a number would match its time by chance.
        " AND (instr(lower(detail), :text) OR instr(lower(data), :text)"
        " AND (type != 'call.finished' OR instr(lower(json_quote(json_extract(data, '$.error'))), :text)))",
        {"run": run_id, "text": dumps(text)[1:-1].lower()},
    )
    return [call_id for (call_id,) in rows]


def page(embedded: str = "null") -> str:
    """One document, whose policy lets it run its own script and fetch only from its own server."""
    html, style, script = (
        Path(__file__).with_name(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    hashes = [
        base64.b64encode(hashlib.sha256(part.encode()).digest()).decode()
        for part in (style, script)
    ]
    policy = "default-src 'none'; img-src data:; connect-src 'self';"
    policy += " style-src 'sha256-{}'; script-src 'sha256-{}'"
    data = embedded.replace("<", "\\u003c")
    return html.format(policy=policy.format(*hashes), style=style, script=script, data=data)


def standalone_page(records: Records, run_id: str) -> str:
    events: dict[str | None, list[Any]] = {}
    for entry in records.events(run_id):
        if entry.detail is None and entry.type not in ("cell.printed", "text.streamed"):
            events.setdefault(entry.call_id, []).append(
                {"type": entry.type, "data": json.loads(entry.data)}
            )
    sharer = Sharer()
    calls = {
        id: sharer.shorten(id, attrs.asdict(call, recurse=False)) | {"events": events.get(id, [])}
        for id, call in records.calls(run_id).items()
    }
    return page(
        f'{{"timeline":{timeline(records, records.find_run(run_id))},"calls":{dumps(calls)}}}'
    )
