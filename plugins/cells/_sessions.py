"""Which run has which sessions."""

import functools

import anyio
import attrs

from cellbus.bus import encode
from cellbus.kernel import Context
from cellbus.sandbox import Pool, Session, Turn


@attrs.define(eq=False)
class Seat:
    """A named session, and the queue of cells for it."""

    session: Session
    turns: anyio.Lock = attrs.Factory(lambda: anyio.Lock(fast_acquire=True))


@attrs.define
class Sessions:
    _pool: Pool
    _runs: dict[str | None, dict[str, Seat]] = attrs.Factory(dict)

    async def run(self, ctx: Context, name: str, turn: Turn) -> None:
        if ctx.run_id not in self._runs:
            self._runs[ctx.run_id] = {}
            ctx.on_run_close(functools.partial(self._close_run, ctx.run_id))
        seats = self._runs[ctx.run_id]
        if name not in seats:
            seats[name] = Seat(self._pool.new_session())
        async with seats[name].turns:
            session = seats[name].session
            if not session.cells and turn.cell.context is None:
                turn.cell.context = encode(ctx.settings.context)
            await session.run(turn)

    async def _close_run(self, run_id: str | None) -> None:
        async with anyio.create_task_group() as closers:
            for seat in self._runs.pop(run_id).values():
                closers.start_soon(self._pool.close, seat.session)
