"""Sessions that share a zygote."""

import contextlib
from collections.abc import AsyncIterator

import anyio
import anyio.abc

from ._frames import Frames, SandboxError
from ._options import Options
from ._session import Session
from ._zygote import Zygote


class Pool:
    def __init__(self, options: Options, tasks: anyio.abc.TaskGroup) -> None:
        self._options, self._tasks = options, tasks
        self._zygote: Zygote | None = None
        self._forking = anyio.Lock(fast_acquire=True)
        self._sessions: set[Session] = set()

    def new_session(self) -> Session:
        """Return a session, which is the caller's to `close`."""
        try:
            session = Session(self._options, self._tasks, self._fork_supervisor)
        except OSError as error:
            raise SandboxError(f"No worker can start. {error}") from error
        self._sessions.add(session)
        return session

    async def close(self, session: Session) -> None:
        await session.aclose()
        self._sessions.discard(session)

    async def _fork_supervisor(self) -> Frames:
        async with self._forking:
            if self._zygote is not None:
                try:
                    return await self._zygote.fork_supervisor()
                except ConnectionError:
                    dead, self._zygote = self._zygote, None
                    await dead.aclose()
            self._zygote = await Zygote.start(self._options)
            return await self._zygote.fork_supervisor()

    async def _aclose(self) -> None:
        async with anyio.create_task_group() as closers:
            for session in self._sessions:
                closers.start_soon(session.aclose)
        async with self._forking:
            if self._zygote is not None:
                await self._zygote.aclose()


@contextlib.asynccontextmanager
async def open_pool(options: Options) -> AsyncIterator[Pool]:
    """Leaving the block ends every process that the pool started."""
    async with anyio.create_task_group() as tasks:
        pool = Pool(options, tasks)
        try:
            yield pool
        finally:
            with anyio.CancelScope(shield=True):
                await pool._aclose()
