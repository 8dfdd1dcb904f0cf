"""Cells: real CPython in worker processes, which can always be stopped."""

import time
from collections.abc import AsyncIterator
from typing import Any

from cellbus.bus import encode
from cellbus.kernel import CallFailed, Context, Plugin
from cellbus.plugins.contracts import CellFailed, CellResult, RunCell
from cellbus.sandbox import Cell, SandboxError, open_pool

from ._bridge import Bridge
from ._sessions import Sessions
from ._settings import CellSettings

__all__ = ["cells"]


def cells(**settings: Any) -> Plugin:
    """Make the plugin that answers `RunCell`. Its settings are listed in docs/cells.md."""
    plugin = Plugin("cells", settings=CellSettings)
    plugin.lifespan(_lifespan)
    plugin.handle(RunCell, effect="read", replay="rerun")(run_cell)
    return plugin.configure(**settings)


async def _lifespan(ctx: Context) -> AsyncIterator[Sessions]:
    async with open_pool(ctx.settings) as pool:
        yield Sessions(pool)


async def run_cell(request: RunCell, ctx: Context) -> CellResult:
    result = await _run(request, ctx)
    if result.status != "ok":
        ctx.set_partial(result)
        error = result.error or result.status
        await ctx.publish(CellFailed(session=request.session, status=result.status, error=error))
    return result


async def _run(request: RunCell, ctx: Context) -> CellResult:
    settings: CellSettings = ctx.settings
    limit = settings.max_script_bytes
    if len(request.code) > limit or len(request.code.encode(errors="replace")) > limit:
        return CellResult(status="limit", error=f"The code is over max_script_bytes ({limit}).")
    if any(above.kind == "cell" and above.name == request.session for above in ctx.ancestry):
        raise CallFailed(f"The session {request.session!r} is waiting for this call. Use another.")
    cell = Cell(
        request.code,
        request.limit_s or settings.limit_s,
        request.filename,
        request.first_line,
        context=encode(request.context),
        seed=int(ctx.call_id, 16),
    )
    bridge, began = Bridge(ctx, request.session, cell), time.monotonic()
    try:
        await ctx.state.run(ctx, request.session, bridge.turn)
    except SandboxError as error:
        raise CallFailed(str(error)) from error
    except BaseException:
        ctx.set_partial(_result(bridge, began))
        raise
    return _result(bridge, began)


def _result(bridge: Bridge, began: float) -> CellResult:
    turn = bridge.turn
    return CellResult(
        status=turn.status or "cancelled",
        value=None if turn.answered else turn.value,
        stdout="".join(turn.output["stdout"]),
        stderr="".join(turn.output["stderr"]),
        error=turn.error,
        answer=turn.value if turn.answered else None,
        answered=turn.answered,
        calls=bridge.calls,
        variables_changed=turn.changed,
        state=turn.state,
        lost=turn.lost,
        elapsed_s=time.monotonic() - began,
    )
