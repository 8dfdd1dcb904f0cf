"""Which run has which sessions, and when a session has to go."""

import functools
import math
import time
from typing import Any, Protocol

import anyio
import attrs

from cellbus.bus import encode
from cellbus.kernel import Context
from cellbus.sandbox import Setback, Turn

from ._settings import CellSettings


class AnySession(Protocol):
    """The sandbox's `Session`, or one on another machine."""

    cells: int
    setback: Setback | None

    async def run(self, turn: Turn) -> None: ...

    async def read(self, name: str, offset: int, size: int) -> bytes: ...


class AnyPool(Protocol):
    def new_session(self) -> AnySession: ...

    async def close(self, session: Any) -> None: ...


@attrs.define(eq=False)
class Seat:
    """A session's name in a run. It outlives the session, to tell the next cell what happened."""

    session: AnySession | None = None
    turns: anyio.Semaphore = attrs.Factory(lambda: anyio.Semaphore(1))
    wanted_by: int = 0  # Cells that are running or waiting here.
    idle_since: float = 0
    cells: int = 0
    context: object = None
    setback: Setback | None = None
    # These two are set only by replay.
    inexact: bool = False
    without_grants: bool = False

    def skip(self, number: int, context: object, *, exact: bool) -> None:
        """Count a recorded cell that is not run again."""
        self.cells, self.inexact = number, self.inexact or not exact
        self.context = self.context if context is None else context
        if self.session is not None:
            self.session.cells = number


@attrs.define
class RunCells:
    seats: dict[str, Seat] = attrs.Factory(dict)
    calls: int = 0


@attrs.define
class Sessions:
    """Its owner runs `expire` in a task."""

    _pool: AnyPool
    _pool_without_grants: AnyPool
    _settings: CellSettings
    _runs: dict[str | None, RunCells] = attrs.Factory(dict)
    _live: set[Seat] = attrs.Factory(set)

    def of(self, ctx: Context) -> RunCells:
        if ctx.run_id not in self._runs:
            self._runs[ctx.run_id] = RunCells()
            ctx.on_run_close(functools.partial(self._close_run, ctx.run_id))
        return self._runs[ctx.run_id]

    async def run(self, seat: Seat, turn: Turn) -> None:
        seat.wanted_by += 1
        try:
            if seat.wanted_by == 1:
                seat.turns.acquire_nowait()
            else:
                await seat.turns.acquire()
            try:
                if turn.cell.context is not None:
                    seat.context = turn.cell.context
                if (session := seat.session or await self._open(seat, turn)) is not None:
                    await session.run(turn)
            finally:
                seat.turns.release()
        finally:
            seat.wanted_by -= 1
            seat.idle_since, seat.cells = time.monotonic(), max(seat.cells, turn.number)

    async def _open(self, seat: Seat, turn: Turn) -> AnySession | None:
        limit = self._settings.max_sessions
        while len(self._live) >= limit:
            if not (idle := self._idle()):
                turn.stop("limit", f"All of max_sessions ({limit}) are running a cell.")
                return None
            await self.close(
                idle[0], f"The session was closed to stay within max_sessions ({limit})."
            )
        session = seat.session = (
            self._pool_without_grants if seat.without_grants else self._pool
        ).new_session()
        session.cells, session.setback, seat.setback = seat.cells, seat.setback, None
        turn.cell.context = encode(self._settings.context) if seat.context is None else seat.context
        self._live.add(seat)
        return session

    def _idle(self) -> list[Seat]:
        idle = (seat for seat in self._live if not seat.wanted_by)
        return sorted(idle, key=lambda seat: seat.idle_since)

    async def expire(self) -> None:
        idle_s = self._settings.idle_s
        while True:
            idle = self._idle()
            due = idle[0].idle_since + idle_s if idle else math.inf
            if due <= time.monotonic():
                await self.close(idle[0], f"The session expired after idle_s ({idle_s:g}s).")
            else:
                await anyio.sleep(min(due - time.monotonic(), idle_s))

    async def close(self, seat: Seat, reason: str) -> None:
        session, seat.session = seat.session, None
        if session is not None:
            self._live.remove(seat)
            seat.setback = Setback(None, (f"{reason} All variables are gone.",))
            await self._pool.close(session)
            await self._pool_without_grants.close(session)

    async def _close_run(self, run_id: str | None) -> None:
        async with anyio.create_task_group() as closers:
            for seat in self._runs.pop(run_id).seats.values():
                closers.start_soon(self.close, seat, "The run was closed.")
