"""Showing a run in a terminal: a tree of the open calls, redrawn below what has been printed."""

import threading
import time
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from .displays import PlainDisplay
from .tree import Line, Node, draw

_MAX_OPEN_LINE = 4096


def styled(lines: Iterable[Line]) -> Text:
    rows = (Text.assemble(*line) for line in lines)
    return Text("\n", no_wrap=True, overflow="ellipsis").join(rows)


class LiveDisplay(PlainDisplay):
    """A script's cell, or a run's own call, moves up among the printed lines when it ends."""

    def __init__(self, out: TextIO) -> None:
        super().__init__(out)
        self._console = Console(file=out, highlight=False, markup=False, emoji=False)
        self._tops: list[Node] = []
        self._open_line = Text()
        self._lock = threading.Lock()  # rich redraws from a thread of its own.
        self._live = Live(
            console=self._console,
            get_renderable=self._render,
            transient=True,
            refresh_per_second=12,
        )

    def _render(self) -> Text:
        with self._lock:
            lines = list(draw(self._tops, time.time()))
            if self._open_line:
                lines.insert(0, [(self._open_line.plain[-self._console.width :], "")])
        room = max(self._console.height - 2, 3)
        if len(lines) > room:
            lines[1 : 1 + len(lines) - room + 1] = [[("…", "dim")]]
        return styled(lines)

    def _started(self, node: Node) -> None:
        if node.kind == "script":
            return
        with self._lock:
            top = node.parent is None or node.parent.kind == "script"
            (self._tops if top or node.parent is None else node.parent.children).append(node)
        self._live.start()

    def _finished(self, node: Node) -> None:
        if node in self._tops:
            with self._lock:
                self._tops.remove(node)
            self._end_line()
            self._console.print(
                styled(draw([node], time.time())), no_wrap=True, overflow="ellipsis"
            )

    def _print(self, stream: str, output: str) -> None:
        style = "yellow" if stream == "stderr" else ""
        whole, newline, rest = output.rpartition("\n")
        if newline:
            self._open_line.append(whole, style)
            self._end_line(always=True)
        with self._lock:
            self._open_line.append(rest, style)
        if len(self._open_line) > _MAX_OPEN_LINE:
            self._end_line()

    def _end_line(self, *, always: bool = False) -> None:
        with self._lock:
            line, self._open_line = self._open_line, Text()
        if line or always:
            self._console.print(line, soft_wrap=True)

    def _note(self, line: str) -> None:
        self._end_line()
        self._console.print(line, style="magenta", soft_wrap=True)

    def close(self) -> None:
        self._end_line()
        self._live.stop()
