"""A session: cells take turns in one worker, whose twin takes over if it dies."""

import contextlib
import errno
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.abc
import anyio.to_thread

from . import _scratch
from ._conversation import Conversation
from ._frames import Done, ProtocolError, Ready, SandboxError
from ._options import Options
from ._supervisor import Supervisor, Worker
from ._turn import Setback, Turn

_READY_TIMEOUT_S = 60
_RESTORE_TIMEOUT_S = 5


class Session:
    """Its owner lets in one `run` at a time, and ends with `aclose`."""

    def __init__(
        self,
        options: Options,
        tasks: anyio.abc.TaskGroup,
        fork_supervisor: Callable[[], Awaitable[Supervisor]],
    ) -> None:
        self.cells = 0
        self.link: socket.socket | None = None  # A new worker finds its number in CELLBUS_LINK.
        self.setback: Setback | None = None  # What the next cell must be told.
        self._options, self._tasks, self._fork_supervisor = options, tasks, fork_supervisor
        self._supervisor: Supervisor | None = None
        self._closed = False
        self._finished = 0  # The last cell whose effects the worker holds, or 0 if it is new.
        self._unsaved: str | None = None  # Why that cell got no checkpoint.
        self._context: Any = None
        self._context_since = 0
        self._talk: Conversation | None = None
        self._talk_began: anyio.Event | None = None

    async def read(self, name: str, offset: int, size: int) -> bytes:
        """Part of a file in its scratch folder, or `OSError`."""
        if self._supervisor is None or (scratch := self._supervisor.scratch) is None:
            raise OSError(errno.ENOENT, "The session has no scratch folder")
        return await anyio.to_thread.run_sync(_scratch.read, scratch, name, offset, size)

    async def start(self) -> tuple[Supervisor, Worker]:
        """Make sure that a worker is ready. Raise `SandboxError` if none can be."""
        supervisor = self._supervisor
        if supervisor is not None and (worker := supervisor.worker) is not None:
            if worker.gone.is_set() and worker.is_ready:
                with anyio.CancelScope(shield=True):
                    await self._recover(
                        supervisor, f"Between cells, the worker {worker.cause_of_death}."
                    )
            if (worker := supervisor.worker) and worker.is_ready and not worker.gone.is_set():
                return supervisor, worker
        if self._closed:
            raise SandboxError("The session is closed.")
        try:
            if supervisor is None or supervisor.ended.is_set():
                supervisor = await self._new_supervisor()
            limit = self._options.max_frame_bytes
            worker = supervisor.worker or supervisor.start_worker(
                limit, restore=False, link=self.link
            )
        except OSError as error:
            raise SandboxError(f"No worker can start. {error}") from error
        if await self._greet(supervisor, worker, _READY_TIMEOUT_S) is None:
            said = b"".join(map(supervisor.pipes.read, supervisor.pipes.ready()))
            cause = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(f"No worker can start. {cause or f'It {worker.cause_of_death}.'}")
        return supervisor, worker

    async def _new_supervisor(self) -> Supervisor:
        if self._supervisor is not None:
            await self._supervisor.aclose()
        supervisor = self._supervisor = await self._fork_supervisor()
        self._tasks.start_soon(supervisor.watch, self._mourn)
        for fd in supervisor.pipes.streams:
            self._tasks.start_soon(self._pump, supervisor, fd)
        if self._closed:
            await supervisor.aclose()
        return supervisor

    async def _greet(
        self, supervisor: Supervisor, worker: Worker, timeout_s: float
    ) -> Ready | None:
        with anyio.move_on_after(timeout_s), contextlib.suppress(ProtocolError):
            # A cell may have ended, and left its twin, after the host gave up on it.
            if isinstance(ready := await worker.receive(), Ready) and ready.after <= self.cells:
                worker.is_ready, worker.promised = True, ready.after
                return ready
        await supervisor.kill(worker)
        worker.close()
        supervisor.worker = None
        return None

    async def run(self, turn: Turn) -> None:
        """Run a cell. Cancelling stops it: by an interrupt and, after `grace_s`, by a kill."""
        try:
            if not await self._attempt(turn, may_retry=True):
                await self._attempt(turn, may_retry=False)
        finally:
            if turn.number:
                turn.setback, self.setback = self.setback, None

    async def _attempt(self, turn: Turn, may_retry: bool) -> bool:
        """Return False if the worker turns out to have died before it could read the cell."""
        supervisor, worker = await self.start()
        talk, done = self._begin(turn, supervisor, worker), None
        try:
            with turn.host.move_on_after(turn.cell.limit_s) as turn.scope:
                done = await talk.hold()
            if turn.scope.cancelled_caught:
                turn.stop("timeout", f"The cell passed its limit_s of {turn.cell.limit_s:g}s.")
            elif done is None:
                await supervisor.kill(worker)
                if may_retry and worker.frames.refused and not (talk.asked or turn.status):
                    self.cells, turn.number, talk.over = self.cells - 1, 0, True
                    return False
        except ProtocolError as error:
            await self._expel(talk, supervisor, error)
        except BaseException:
            worker.interrupt(
                turn.number
            )  # At once, so that the worker unwinds while the host does.
            turn.stop("cancelled", "The cell was cancelled.")
            raise
        finally:
            turn.scope = None
            await self._end(talk, supervisor, done)
        return True

    def _begin(self, turn: Turn, supervisor: Supervisor, worker: Worker) -> Conversation:
        cell = turn.cell
        turn.number = self.cells = self.cells + 1
        frame = {
            "id": "run",
            "cell": turn.number,
            "code": cell.code,
            "filename": cell.filename or f"<cell {turn.number}>",
            "first_line": cell.first_line,
        }
        if not self._finished:
            frame["seed"] = cell.seed
        if cell.context is not None:
            self._context, self._context_since = cell.context, turn.number
        if self._context_since > self._finished:
            frame["context"] = self._context
        worker.frames.post(frame)
        supervisor.note_busy()
        self._talk = Conversation(turn, worker, supervisor.pipes)
        self._wake_pumps()
        return self._talk

    async def _end(self, talk: Conversation, supervisor: Supervisor, done: Done | None) -> None:
        try:
            if not talk.over and (done is None or talk.pipes.ready()):
                with anyio.CancelScope(shield=True):
                    done = done or await self._stop(talk, supervisor)
                    await talk.drain()
        except BaseException:
            supervisor.order_kill()  # asyncio can cancel past a shield, and the cell must not run on.
            raise
        finally:
            self._talk, talk.over = None, True
        if done is not None:
            self._finished, self._unsaved = done.cell, done.unsaved
            talk.worker.promised = 0 if done.unsaved else done.cell
            talk.turn.finish(done)

    async def _stop(self, talk: Conversation, supervisor: Supervisor) -> Done | None:
        """Interrupt the cell, and kill it if that doesn't do. Return its last frame, if any."""
        worker, grace_s = talk.worker, self._options.grace_s
        if worker.gone.is_set():
            reason = self._note_death(talk)
        else:
            try:
                if (done := await talk.interrupt(grace_s)) is not None:
                    return done
            except ProtocolError as error:
                await self._expel(talk, supervisor, error)
                return None
            await supervisor.kill(worker)
            reason = f"The cell didn't stop within grace_s ({grace_s:g}s), so it was killed."
        await self._recover(supervisor, reason)
        return None

    async def _recover(self, supervisor: Supervisor, reason: str) -> None:
        """Have the twin of a dead worker take over, and note what that means for the variables."""
        dead, supervisor.worker, ready = supervisor.worker, None, None
        if dead is not None:
            dead.close()
        if dead is not None and dead.left_twin and not self._closed:
            with contextlib.suppress(OSError):
                twin = supervisor.start_worker(self._options.max_frame_bytes, restore=True)
                ready = await self._greet(supervisor, twin, _RESTORE_TIMEOUT_S)
        if ready is not None:
            undone = [f"What cell {self._finished} did is gone too."] * (
                ready.after < self._finished
            )
            went_back = f"{reason} The variables are as they were after cell {ready.after}."
            self._note(Setback(ready.after, (went_back, *undone, *ready.lost)))
        elif not self._finished and self._options.checkpoint and not supervisor.ended.is_set():
            self._note(Setback(0, (f"{reason} The session is empty, as it was before.",)))
        else:
            why = f" The last cell had no checkpoint: {self._unsaved}." if self._unsaved else ""
            self._note(Setback(None, (f"{reason} All variables are gone.{why}",)))
        self._finished = 0 if ready is None else ready.after

    def _note(self, setback: Setback) -> None:
        """Have the current or the next cell report this."""
        self.setback = setback if self.setback is None else self.setback.then(setback)

    async def _expel(
        self, talk: Conversation, supervisor: Supervisor, error: ProtocolError
    ) -> None:
        reason = f"The worker sent {error}, so its session was ended."
        talk.turn.stop("crashed", reason)
        talk.over, self._finished = True, 0
        self._note(Setback(None, (f"{reason} All variables are gone.",)))
        self._supervisor = None
        self._wake_pumps()
        await supervisor.aclose()

    def _mourn(self, worker: Worker) -> None:
        if (talk := self._talk) is not None and talk.worker is worker and talk.asked:
            self._note_death(talk)  # No one may be reading its socket just now.

    def _note_death(self, talk: Conversation) -> str:
        limit = talk.worker.limit
        reason = f"The worker {talk.worker.cause_of_death}."
        if limit is not None:
            reason = f"The cell passed {limit} ({getattr(self._options, limit)}), and was killed."
        talk.turn.stop("crashed" if limit is None else "limit", reason)
        return reason

    async def _pump(self, supervisor: Supervisor, fd: int) -> None:
        """Pass output on as it comes. What comes between cells waits for the next one."""
        while fd in supervisor.pipes.streams and not supervisor.ended.is_set():
            await supervisor.pipes.wait(fd)
            if self._closed or supervisor is not self._supervisor:
                return
            if self._talk is not None:
                await self._talk.drain()
            else:
                self._talk_began = self._talk_began or anyio.Event()
                await self._talk_began.wait()

    def _wake_pumps(self) -> None:
        if self._talk_began is not None:
            self._talk_began.set()
            self._talk_began = None

    async def aclose(self) -> None:
        """End all of the session's processes. A cell that is running comes back as crashed."""
        self._closed = True
        if self._talk is not None:
            self._talk.turn.stop("crashed", "The session was closed.")
        self._wake_pumps()
        if self._supervisor is not None:
            await self._supervisor.aclose()
