"""Showing a run as it happens: as JSON Lines, or as plain lines. A display may block."""

import sys
from typing import Any, TextIO

from cellbus.bus import CallFinished, CallStarted, Envelope, Event, EventsMissed, dumps, encode
from cellbus.plugins.contracts import (
    AgentReply,
    CellDisplayed,
    CellFailed,
    CellPrinted,
    CellWroteFiles,
    Display,
    Emitted,
    InstallProgressed,
    SessionLost,
    SessionRestored,
    TextStreamed,
)

from .._config.standard import bookkeeping_kinds
from . import text
from .pictures import DisplayFiles, is_picture
from .tree import Node, gist

_MAX_FILES_SHOWN = 10


def last_line(run_id: str, status: str, result: Any, error: str | None) -> str:
    fields = {"run": run_id, "status": status, "result": encode(result)}
    if isinstance(result, AgentReply):
        fields |= {"result": result.text} | (
            {"incomplete": result.blocked_by} if result.blocked_by else {}
        )
    return dumps(fields if error is None else fields | {"error": error})


class JsonDisplay:
    def __init__(self, out: TextIO) -> None:
        self._out = out

    def show(self, envelopes: list[Envelope[Event]]) -> None:
        self._out.writelines(each.to_json() + "\n" for each in envelopes)
        self._out.flush()

    def answer(self, reply: AgentReply) -> None:
        print(dumps({"type": "answer", "data": encode(reply)}), file=self._out, flush=True)

    def close(self) -> None:
        pass

    def end(self, run_id: str, status: str, result: Any, error: str | None) -> None:
        print(last_line(run_id, status, result, error), file=self._out, flush=True)


class PlainDisplay:
    """A line for each call's start and end, among the cells' own output."""

    def __init__(self, out: TextIO, *, quiet: bool = False) -> None:
        self._out, self._quiet = out, quiet
        self._open: dict[str | None, Node] = {}
        self._mid_line = False
        self.files = DisplayFiles()
        self._routine = bookkeeping_kinds()

    def show(self, envelopes: list[Envelope[Event]]) -> None:
        for envelope in envelopes:
            match event := envelope.event:
                case CallStarted():
                    parent = self._open.get(event.parent_id)
                    node = Node(
                        event.call_id, event.kind, event.name, event.summary, envelope.time, parent
                    )
                    self._open[event.call_id] = node
                    if node.kind not in self._routine:
                        self._started(node)
                case CellFailed() if envelope.call_id in self._open:
                    node = self._open[envelope.call_id]
                    node.status, node.error = event.status, event.error
                case CallFinished() if event.call_id in self._open:
                    node = self._open.pop(event.call_id)
                    if node.status == "running" or event.status != "ok":
                        node.status, node.error = event.status, event.error
                    node.elapsed_s = event.elapsed_s
                    if node.kind not in self._routine:
                        self._finished(node)
                case TextStreamed() if envelope.call_id in self._open:
                    self._streamed(self._open[envelope.call_id], event)
                case CellPrinted() if not self._is_an_agents(envelope.call_id):
                    self._print(event.stream, text.harmless(event.text))
                case CellDisplayed():
                    self._displayed(event.display, envelope)
                case InstallProgressed():
                    self._print("stderr", text.line(event.text) + "\n")
                case Emitted():
                    self._note(text.line(f"emit {event.name} {text.value(event.data)}"))
                case SessionRestored() | SessionLost():
                    self._note(text.line(f"session {event.session}: {' '.join(event.lost)}", 4000))
                case CellWroteFiles():
                    for file in event.files[:_MAX_FILES_SHOWN]:
                        place = file.kept_at or f"{file.path} (to keep it, pass --keep-files DIR)"
                        self._note(text.line(f"wrote {place}"))
                case EventsMissed():
                    self._note(f"({event.count} events were not shown)")
        self._flush()

    def _displayed(self, display: Display, envelope: Envelope[Event]) -> None:
        """A cell's last value isn't printed, since the script's last is its result."""
        if display.is_value and self._quiet:
            return
        if not (is_picture(display) or display.is_value):
            plain = display.data.get("text/plain", "")
            self._print("stdout", "\n" * self._mid_line + text.harmless(f"{plain!s}\n"))
        try:
            path = self.files.write(display, envelope.run_id or "")
            line = path and text.line(f"displayed {path}", 1000)
        except OSError as error:
            line = text.line(f"A display can't be written: {error}")
        if line:
            self._print("stderr" if self._quiet else "stdout", "\n" * self._mid_line + line + "\n")

    def _is_an_agents(self, call_id: str | None) -> bool:
        """What an agent's cell prints is for its model. `show` has it."""
        node = self._open.get(call_id)
        if node is not None and node.kind == "tool":  # A command's output is for the person too.
            return self._quiet
        while node is not None and node.kind != "agent":
            node = node.parent
        return node is not None

    def _started(self, node: Node) -> None:
        self._note(f"{'  ' * node.depth}start {node.title}  {text.line(node.summary)}".rstrip())

    def _finished(self, node: Node) -> None:
        error = f"  {text.line(gist(node.error))}" if node.error else ""
        took = text.duration(node.elapsed_s or 0)
        self._note(f"{'  ' * node.depth}{node.status} {node.title}  {took}{error}")

    def _streamed(self, node: Node, event: TextStreamed) -> None:
        """Plain lines have the answer once, at the end."""

    def answer(self, reply: AgentReply) -> None:
        self._say(reply.text)
        if reply.status != "completed":
            print(text.line(f"This answer is incomplete. {reply.blocked_by}"), file=sys.stderr)

    def _say(self, markdown: str) -> None:
        if markdown:
            self._print("stdout", "\n" * self._mid_line + text.harmless(markdown) + "\n")
            self._flush()

    def _print(self, stream: str, output: str) -> None:
        if stream == "stdout":
            self._out.write(output)
            self._mid_line = not output.endswith("\n")
        else:
            self._flush()
            print(output, end="", file=sys.stderr, flush=True)

    def _note(self, line: str) -> None:
        if not self._quiet:
            self._print("stdout", "\n" * self._mid_line + line + "\n")

    def _flush(self) -> None:
        self._out.flush()

    def close(self) -> None:
        pass

    def end(self, run_id: str, status: str, result: Any, error: str | None) -> None:
        if isinstance(result, AgentReply):
            self.answer(result)
        elif result is not None:
            print("\n" * self._mid_line + text.value(result), file=self._out)
        self._out.flush()
        if error is not None:
            print(text.harmless(error), file=sys.stderr)
        if not self._quiet:
            print(f"run {run_id}: {status}", file=sys.stderr)
