"""The replies of the public routes that read runs, and of `cellbus runs --json`. They never change."""

import json
from collections.abc import Collection
from typing import Any

import attrs

from cellbus.bus import CallRecord, Records, RunRecord, dumps

_DRAWN = ("call.started", "call.finished", "cell.failed")
_STREAMED = ("cell.printed", "text.streamed")
_MAX_EVENTS_OF_A_CALL = 500


def run_row(records: Records, run: RunRecord, routine: Collection[str] = ()) -> dict[str, Any]:
    """A call of a `routine` kind gives the title only if the run has no other."""
    is_chat = run.tags.get("command") == "chat"  # It may begin with a slash command.
    kind = "agent" if is_chat else None
    first = records.first_call(run.id, kind=kind, ignored_kinds=routine)
    first = first or records.first_call(run.id, kind=kind)
    inputs = records.inputs(run.id)
    title = " ".join(filter(None, (first.get(key) for key in ("kind", "name", "summary"))))
    fork = {key: inputs.get(key) for key in ("origin", "forked_at")}
    return {"run": run.id, **attrs.asdict(run), "title": title, **fork}


def timeline(records: Records, run: RunRecord, after: int = 0) -> str:
    """JSON of the starts and ends of calls. The events are passed on as they are stored, unparsed."""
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
    whole = attrs.asdict(call, recurse=False)
    del whole["notes"]  # A cell's would give away the secrets that it made.
    return whole | {"events": events}
