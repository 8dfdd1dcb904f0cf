"""Sessions that share a zygote."""

import contextlib
import os
import resource
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import anyio
import anyio.abc

from ._frames import SandboxError
from ._options import Options
from ._session import Session
from ._supervisor import Supervisor
from ._zygote import Launch, Zygote

_REFILL_DELAY_S = 0.002  # The session that was just taken gets the processors first.
_SPARE_DESCRIPTORS = 32


class Pool:
    """It keeps one spare session started, so that a new one is ready at once."""

    def __init__(
        self,
        options: Options,
        hidden: Sequence[Path],
        tasks: anyio.abc.TaskGroup,
        zygote: Launch | None = None,
    ) -> None:
        self.options, self._hidden, self._tasks = options, hidden, tasks
        self._early = zygote
        self._zygote: Zygote | None = None
        self._forking = anyio.Lock(fast_acquire=True)
        self._sessions: set[Session] = set()
        self._spare: Session | None = None
        self._spare_taken = anyio.Event()

    def new_session(self) -> Session:
        """Return a session, which is the caller's to `close`."""
        session, self._spare = self._spare or self._blank(), None
        self._spare_taken.set()
        return session

    def _blank(self) -> Session:
        session = Session(self.options, self._tasks, self._fork_supervisor)
        self._sessions.add(session)
        return session

    async def close(self, session: Session) -> None:
        """Close a session, if it is one of this pool's."""
        if session in self._sessions:
            await session.aclose()
            self._sessions.discard(session)

    async def _keep_a_spare(self) -> None:
        while True:
            session = self._blank()
            try:
                await session.start()
                self._spare = session
            except SandboxError:  # Whoever wants a session next meets this too, and is told.
                await self.close(session)
            self._spare_taken = anyio.Event()
            await self._spare_taken.wait()
            await anyio.sleep(_REFILL_DELAY_S)

    async def _fork_supervisor(self) -> Supervisor:
        async with self._forking:
            _make_room_for_descriptors()
            if self._zygote is not None:
                try:
                    return await self._zygote.fork_supervisor()
                except ConnectionError:
                    dead, self._zygote = self._zygote, None
                    await dead.aclose()
            self._zygote = await Zygote.start(self.options, self._hidden, self._early)
            return await self._zygote.fork_supervisor()

    async def _aclose(self) -> None:
        async with anyio.create_task_group() as closers:
            for session in self._sessions:
                closers.start_soon(session.aclose)
        async with self._forking:
            if self._zygote is not None:
                await self._zygote.aclose()


def _make_room_for_descriptors() -> None:
    """Raise this process's soft limit, which is often 256 or 1,024, once half of it is in use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        if soft != hard and 2 * len(os.listdir("/dev/fd")) + _SPARE_DESCRIPTORS > soft:
            wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.asynccontextmanager
async def open_pool(
    options: Options,
    hidden: Sequence[Path] = (),
    *,
    spare: bool = True,
    zygote: Launch | None = None,
) -> AsyncIterator[Pool]:
    """Leaving the block ends every process that the pool started. No grant reaches `hidden` files.

    `zygote` is one that was started early. It is used if it has the right Python and variables.
    """
    raised: BaseException | None = None
    async with anyio.create_task_group() as tasks:
        pool = Pool(options, hidden, tasks, zygote)
        try:
            async with anyio.create_task_group() as spares:
                if spare:
                    spares.start_soon(pool._keep_a_spare)  # noqa: SLF001
                try:
                    yield pool
                except BaseException as error:
                    raised = error  # Raised below, or the task groups would wrap it.
                spares.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await pool._aclose()  # noqa: SLF001
        tasks.cancel_scope.cancel()
    if raised is not None:
        raise raised
