"""The timeline: its page, and the data that the page asks for. All of this blocks."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import attrs

from cellbus.bus import CallRecord, Records, RunRecord, Sharer, dumps

from ..._config.standard import bookkeeping_kinds

_DRAWN = ("call.started", "call.finished", "cell.failed")
_STREAMED = ("cell.printed", "text.streamed")
_MAX_EVENTS_OF_A_CALL = 500


def run_row(records: Records, run: RunRecord) -> dict[str, Any]:
    first, inputs = records.first_call(run.id), records.inputs(run.id)
    title = " ".join(filter(None, (first.get(key) for key in ("kind", "name", "summary"))))
    fork = {key: inputs.get(key) for key in ("origin", "forked_at")}
    return {"run": run.id, **attrs.asdict(run), "title": title, **fork}


def timeline(records: Records, run: RunRecord, after: int = 0) -> str:
    """JSON of what the waterfall draws. The events are passed on as they are stored, unparsed."""
    last_seq = records.last_seq(run.id)
    events = records.events_as_json(run.id, _DRAWN, after, last_seq)
    return f'{{"run":{dumps(run_row(records, run))},"seq":{last_seq},"events":{events}}}'


def call_in_full(records: Records, run_id: str, call: CallRecord) -> dict[str, Any]:
    events: list[dict[str, Any]] = []
    printed = []
    for kind, data in records.published_in(run_id, call.call_id):
        if kind == "cell.printed" and call.status == "running":
            printed.append(json.loads(data)["text"])
        elif kind not in _STREAMED and len(events) < _MAX_EVENTS_OF_A_CALL:
            events.append({"type": kind, "data": records.parse(data)})
    if printed:
        call = attrs.evolve(call, partial={"stdout": "".join(printed)})
    return attrs.asdict(call, recurse=False) | {"events": events}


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
    routine = " ".join(sorted(bookkeeping_kinds()))
    data = embedded.replace("<", "\\u003c")
    return html.format(
        policy=policy.format(*hashes), style=style, script=script, data=data, routine=routine
    )


def standalone_page(records: Records, run_id: str) -> str:
    events: dict[str | None, list[Any]] = {}
    for entry in records.events(run_id):
        if entry.detail is None and entry.type not in _STREAMED:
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
