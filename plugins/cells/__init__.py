"""Cells: real CPython in confined worker processes, which can always be stopped."""

import time
from collections.abc import AsyncIterator
from typing import Any

import anyio

from cellbus.kernel import CallFailed, Context, Plugin
from cellbus.plugins.contracts import (
    CloseSession,
    ListSessions,
    ReadCellFile,
    ReadCellLimits,
    RunCell,
    SessionInfo,
)
from cellbus.sandbox import open_pool

from . import _files
from ._running import check_not_inside, run_cell
from ._sessions import Sessions
from ._settings import CellSettings

__all__ = ["cells"]


def cells(**settings: Any) -> Plugin:
    """Make the plugin that answers `RunCell`. Its settings are listed in docs/cells.md."""
    plugin = Plugin("cells", settings=CellSettings)
    plugin.lifespan(_lifespan)
    plugin.handle(RunCell, effect="read", replay="rerun")(run_cell)
    plugin.handle(CloseSession, effect="read", replay="rerun")(close_session)
    plugin.handle(ListSessions, effect="read")(list_sessions)
    plugin.handle(ReadCellFile, effect="read")(read_cell_file)
    plugin.handle(ReadCellLimits, effect="read")(read_limits)
    return plugin.configure(**settings)


async def _lifespan(ctx: Context) -> AsyncIterator[Sessions]:
    hidden = [] if ctx.journal is None else [ctx.journal]
    harmless = ctx.settings.model_copy(
        update={"write": (), "net": False, "unconfined": False, "head_start": None}
    )
    opener = open_pool if (remote := ctx.state_of("remote")) is None else remote.open_pool
    async with (
        opener(ctx.settings, hidden) as pool,
        opener(harmless, hidden, spare=False) as harmless_pool,
        anyio.create_task_group() as tasks,
    ):
        sessions = Sessions(pool, harmless_pool, ctx.settings)
        tasks.start_soon(sessions.expire)
        yield sessions
        tasks.cancel_scope.cancel()


async def read_cell_file(request: ReadCellFile, ctx: Context) -> bytes:
    seat = ctx.state.of(ctx).seats.get(request.session)
    if seat is None or seat.session is None:
        raise CallFailed(f"This run has no live session named {request.session!r}.")
    try:
        return await _files.read(seat.session, request.path, ctx.settings.max_value_bytes)
    except OSError as error:
        raise CallFailed(f"Can't read {request.path!r}: {error.strerror}.") from None


async def list_sessions(request: ListSessions, ctx: Context) -> list[SessionInfo]:
    now = time.monotonic()
    return [
        SessionInfo(
            name=name,
            cells=seat.cells,
            running=bool(seat.wanted_by),
            idle_s=0 if seat.wanted_by else now - seat.idle_since,
        )
        for name, seat in sorted(ctx.state.of(ctx).seats.items())
        if seat.session is not None
    ]


async def close_session(request: CloseSession, ctx: Context) -> bool:
    check_not_inside(request.session, ctx)
    seat = ctx.state.of(ctx).seats.get(request.session)
    if seat is None or seat.session is None:
        return False
    await ctx.state.close(seat, "The session was closed.")
    return True


async def read_limits(request: ReadCellLimits, ctx: Context) -> dict[str, float]:
    settings: CellSettings = ctx.settings
    calls = min(settings.max_calls_per_cell, settings.max_calls_per_run - ctx.state.of(ctx).calls)
    seconds = min(settings.limit_s, ctx.remaining_s or settings.limit_s)
    budget = ctx.remaining_budget
    return budget | {"seconds": seconds, "calls": min(calls, budget.get("calls", calls))}
