"""Running a cell."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from cellbus.bus import CallStatus, Event, Message
from cellbus.kernel import Request

from ._text import one_line


class CellCall(Message):
    """A call that a cell made."""

    kind: str
    name: str
    status: CallStatus
    elapsed_s: float


class CellResult(Message):
    status: Literal["ok", "error", "timeout", "limit", "crashed", "cancelled"]
    """"cancelled" is found only in the `partial` of an error."""
    value: Any = None
    """The last expression, as plain data. Any part that isn't data is its `repr`."""
    stdout: str = ""
    stderr: str = ""
    error: str | None = None
    answer: Any = None
    answered: bool = False
    """Whether the cell called `answer`, which may have been with None."""
    calls: tuple[CellCall, ...] = ()
    variables_changed: tuple[str, ...] = ()
    """Names that were bound, rebound or deleted, and built-in containers whose length changed."""
    state: Literal["kept", "restored", "lost"] = "kept"
    """What became of the session's variables, during this cell or since the one before."""
    lost: tuple[str, ...] = ()
    """Unless they were kept: why, and what is gone."""
    elapsed_s: float = 0


class RunCell(Request[CellResult], kind="cell", target="session", cost={"calls": 1, "cells": 1}):
    """Run Python in one of this run's sessions.

    A cell that fails or passes `limit_s` is a result. A cancelled one raises `CallCancelled`, with
    that result as its `partial`.
    """

    code: str
    session: str = Field(default="main", min_length=1, max_length=200)
    limit_s: PositiveFloat | None = None
    """The default is the plugin's."""
    context: Any = None
    """Plain data, which this cell and those after it find as `context`."""
    filename: str | None = None
    """With `first_line`, where tracebacks say that the code is."""
    first_line: PositiveInt = Field(default=1, le=10_000_000)

    def call_summary(self) -> str:
        return one_line(self.code[:200].strip().partition("\n")[0])


class CellPrinted(Event):
    """A cell, or a process that it started, wrote some output."""

    session: str
    stream: Literal["stdout", "stderr"]
    text: str


class CellFailed(Event):
    """A cell's result is not "ok". Its call still is, since the result is its reply."""

    session: str
    status: str
    error: str


class Emitted(Event):
    """A cell called `emit`."""

    session: str
    name: str
    data: dict[str, Any]
