"""Cells: real CPython in confined worker processes, which can always be stopped."""

import time
import urllib.parse
from collections.abc import AsyncIterator
from typing import Any

import anyio

from cellbus.bus import encode
from cellbus.kernel import CallFailed, Context, Plugin
from cellbus.plugins.contracts import (
    CellFailed,
    CellFile,
    CellResult,
    CellWroteFiles,
    CloseSession,
    ListSessions,
    ReadCellFile,
    ReadCellLimits,
    RunCell,
    SessionInfo,
    SessionLost,
    SessionRestored,
)
from cellbus.sandbox import Cell, SandboxError, open_pool

from . import _scratch
from ._bridge import Bridge
from ._sessions import Seat, Sessions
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
    async with open_pool(ctx.settings, hidden) as pool, anyio.create_task_group() as tasks:
        sessions = Sessions(pool, ctx.settings)
        tasks.start_soon(sessions.expire)
        yield sessions
        tasks.cancel_scope.cancel()


async def run_cell(request: RunCell, ctx: Context) -> CellResult:
    settings: CellSettings = ctx.settings
    cell = Cell(
        request.code,
        request.limit_s or settings.limit_s,
        request.filename,
        request.first_line,
        context=encode(request.context),
        seed=int(ctx.call_id, 16),
    )
    own = ctx.state.of(ctx)
    seat = own.seats.get(request.session) or own.seats.setdefault(request.session, Seat())
    if seat.wanted_by:
        _check_not_inside(request.session, ctx)
    bridge, began = Bridge(ctx, request.session, cell, own), time.monotonic()
    limit = settings.max_script_bytes
    try:
        if len(request.code) > limit or len(request.code.encode(errors="replace")) > limit:
            bridge.turn.stop("limit", f"The code is over max_script_bytes ({limit}).")
        else:
            await ctx.state.run(seat, bridge.turn)
    except SandboxError as error:
        raise CallFailed(str(error)) from error
    except BaseException:
        with anyio.move_on_after(settings.grace_s + 1, shield=True):
            await _conclude(bridge, seat, began, ctx)
        raise
    return await _conclude(bridge, seat, began, ctx)


def _check_not_inside(session: str, ctx: Context) -> None:
    if any(above.kind == "cell" and above.name == session for above in ctx.ancestry):
        raise CallFailed(f"The session {session!r} is waiting for this call. Use another.")


async def _conclude(bridge: Bridge, seat: Seat, began: float, ctx: Context) -> CellResult:
    turn, setback, name = bridge.turn, bridge.turn.setback, bridge.session
    result = CellResult(
        status=turn.status or "cancelled",
        value=None if turn.answered else turn.value,
        stdout="".join(turn.output["stdout"]),
        stderr="".join(turn.output["stderr"]),
        error=turn.error,
        answer=turn.value if turn.answered else None,
        answered=turn.answered,
        calls=bridge.calls,
        variables_changed=turn.changed,
        files=await _files(turn.files, seat, name, ctx) if turn.files else (),
        number=turn.number,
        state="kept" if setback is None else "lost" if setback.after_cell is None else "restored",
        restored_to=None if setback is None else setback.after_cell,
        lost=() if setback is None else setback.lost,
        elapsed_s=time.monotonic() - began,
    )
    ctx.set_partial(result)
    if result.files:
        await ctx.publish(CellWroteFiles(session=name, files=result.files))
    if result.restored_to is not None:
        await ctx.publish(
            SessionRestored(session=name, after_cell=result.restored_to, lost=result.lost)
        )
    elif result.lost:
        await ctx.publish(SessionLost(session=name, lost=result.lost))
    if result.status not in ("ok", "cancelled"):
        error = result.error or result.status
        await ctx.publish(CellFailed(session=name, status=result.status, error=error))
    return result


async def _files(
    sizes: dict[str, int], seat: Seat, name: str, ctx: Context
) -> tuple[CellFile, ...]:
    kept: dict[str, str | None] = {}
    scratch = None if seat.session is None else seat.session.scratch
    if ctx.settings.keep_files is not None and scratch is not None:
        safe_name = urllib.parse.quote(name, safe="").replace(".", "%2E")
        folder = ctx.settings.keep_files / ctx.run_id / safe_name
        kept = await ctx.run_in_thread(
            lambda: {k: _scratch.keep(scratch, k, folder) for k in sizes}
        )
    return tuple(CellFile(path=k, size=sizes[k], kept_at=kept.get(k)) for k in sorted(sizes))


async def read_cell_file(request: ReadCellFile, ctx: Context) -> bytes:
    seat = ctx.state.of(ctx).seats.get(request.session)
    if not (scratch := seat and seat.session and seat.session.scratch):
        raise CallFailed(f"This run has no live session named {request.session!r}.")
    limit = ctx.settings.max_value_bytes
    try:
        return await ctx.run_in_thread(lambda: _scratch.read(scratch, request.path, limit))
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
    _check_not_inside(request.session, ctx)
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
