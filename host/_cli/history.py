"""Commands that look at recorded runs."""

import json
import sys
import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs
import click

from cellbus.bus import CallRecord, Records, RunRecord, decode, dumps, read_journal
from cellbus.plugins.contracts import AgentReply

from . import inputs, text
from .displays import event_line, last_line
from .tree import Node, draw, plain


def _journal(flags: dict[str, Any]) -> Path:
    if (path := inputs.configure(**flags).journal_path) is None:
        raise inputs.BadInput("The journal is turned off. Name one with --journal.")
    return path


def list_runs(limit: int, as_json: bool, **flags: Any) -> None:
    with inputs.one_line_errors():
        path = _journal(flags)
        if flags["journal"] is None and not path.exists():
            click.echo("No runs yet in this workspace.", err=True)
            return
        with read_journal(path) as journal:
            for run in journal.runs(limit=limit):
                first = journal.first_call(run.id)
                title = " ".join(
                    filter(None, (first.get(key) for key in ("kind", "name", "summary")))
                )
                if as_json:
                    click.echo(dumps({"run": run.id, **attrs.asdict(run), "title": title}))
                else:
                    click.echo(f"{_heading(run)}  {text.line(title, 80)}".rstrip())


def _heading(run: RunRecord) -> str:
    when = datetime.fromtimestamp(run.started).strftime("%Y-%m-%d %H:%M:%S")
    took = "" if run.ended is None else text.duration(run.ended - run.started)
    tags = "".join(f"  {text.line(f'{key}={value}')}" for key, value in run.tags.items())
    return f"{run.id}  {when}  {run.status:<9} {took:>8}{tags}"


def show_run(run: str, expand: bool, as_json: bool, **flags: Any) -> None:
    with inputs.one_line_errors(), read_journal(_journal(flags)) as journal:
        record = journal.find_run(run)
        calls = journal.calls(record.id)
        roots = [call for call in calls.values() if call.parent_id is None]
        result, error = (decode(roots[-1].reply), roots[-1].error) if roots else (None, None)
        if result is not None and roots[-1].request_type == "ask.agent":
            result = AgentReply(**result)
        if as_json:
            _print_events(journal, record.id)
            click.echo(
                last_line(
                    record.id, record.status, result, error if record.status == "failed" else None
                )
            )
            return
    click.echo(_heading(record))
    lines = draw(_tree(calls.values()), time.time(), fold=not expand, ids=True)
    if sys.stdout.isatty():
        from rich.console import Console

        from .live import styled

        Console().print(styled(lines), soft_wrap=True)
    else:
        sys.stdout.writelines(plain(line) + "\n" for line in lines)
    if error is not None or result is not None:
        click.echo(text.value(error or (str(result) if isinstance(result, AgentReply) else result)))


def _print_events(journal: Records, run_id: str) -> None:
    for _, seq, when, call_id, kind, data, _ in journal.events(run_id):
        sys.stdout.write(event_line(seq, when, run_id, call_id, kind, json.loads(data)) + "\n")


def _tree(calls: Iterable[CallRecord]) -> list[Node]:
    nodes: dict[str | None, Node] = {}
    for call in calls:
        parent = nodes.get(call.parent_id)
        node = Node(call.call_id, call.kind, call.name, call.summary, call.started, parent)
        node.status, node.elapsed_s, node.error = call.status, call.elapsed_s, call.error
        if call.request_type == "run.cell" and call.status == "ok":
            node.status, node.error = call.reply["status"], call.reply["error"]
        nodes[call.call_id] = node
        if tokens := call.charges.get("tokens"):
            node.note = f"{tokens:,.0f} tokens"
        if parent is not None and not node.is_routine:
            parent.children.append(node)
    return [node for node in nodes.values() if node.parent is None]
