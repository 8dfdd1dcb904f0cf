"""A session: cells take turns in one worker, whose twin takes over if it dies."""

import contextlib
import errno
import socket
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import anyio
import anyio.abc
import anyio.from_thread
import anyio.to_thread

from . import _saves, _scratch
from ._addresses import AllowedAddresses
from ._backlog import Backlog
from ._child import wire
from ._connections import Connections
from ._conversation import Conversation
from ._frames import Done, ProtocolError, Ready, SandboxError
from ._options import Options
from ._supervisor import Supervisor, WorkerHandle
from ._turn import Setback, Turn, joined

_READY_TIMEOUT_S = 60
_RESTORE_TIMEOUT_S = 5


class Session:
    """Its owner lets in one `run`, `save` or `load` at a time, and ends with `aclose`."""

    def __init__(
        self,
        options: Options,
        tasks: anyio.abc.TaskGroup,
        fork_supervisor: Callable[[], Awaitable[Supervisor]],
    ) -> None:
        self.cells = 0
        self.link: socket.socket | None = None  # A new worker finds its number in CELLBUS_LINK.
        self.setback: Setback | None = None  # What the next cell must be told.
        self._environment: dict[str, Any] = {"environment": None, "preload": ()}
        self._lacks_packages = False  # The worker was started with another environment.
        self._doubt: str | None = None  # Why the worker, which was a twin, can't be relied on.
        self._options, self._tasks, self._fork_supervisor = options, tasks, fork_supervisor
        self._supervisor: Supervisor | None = None
        self._closed = False
        self._finished = 0  # The last cell whose effects the worker holds, or 0 if it is new.
        self._unsaved: str | None = None  # Why that cell got no checkpoint.
        self._backlog = Backlog()
        self._context: Any = None
        self._context_since = 0
        self._connections: Connections | None = None  # If `net` is a list of addresses.
        self._talk: Conversation | None = None
        self._talk_began: anyio.Event | None = None

    async def read(self, name: str, offset: int, size: int) -> bytes:
        """Part of a file in its scratch folder, or `OSError`."""
        return await anyio.to_thread.run_sync(_scratch.read, self._scratch, name, offset, size)

    async def size(self, name: str) -> int:
        """The size of such a file, or `OSError`."""
        return await anyio.to_thread.run_sync(_scratch.size, self._scratch, name)

    async def write(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        """Put a file there, whole or not at all. `parts` is read in a thread, so it may block."""

        def until_cancelled() -> Iterator[bytes | memoryview]:
            for part in parts:
                anyio.from_thread.check_cancelled()
                yield part

        await anyio.to_thread.run_sync(_scratch.write, self._scratch, name, until_cancelled())

    @property
    def _scratch(self) -> Path:
        if self._supervisor is None or self._supervisor.scratch is None:
            raise OSError(errno.ENOENT, "The session has no scratch folder")
        return self._supervisor.scratch

    def use_environment(self, folder: Path, preload: tuple[str, ...] = ()) -> None:
        """Give later cells this virtual environment's packages, before the installed ones.

        A worker can't gain access, so the next cell first moves the variables to a new one.
        """
        if str(folder) != self._environment["environment"]:
            self._environment = {"environment": str(folder), "preload": preload}
            self._lacks_packages = (
                self._supervisor is not None and self._supervisor.worker is not None
            )

    async def save(self, file: IO[bytes], max_bytes: int) -> Setback:
        """Write the variables and the scratch folder to an empty file, or raise `SaveError`.

        Return what the first cell after `load` must be told.
        """
        supervisor, worker = await self.start()
        order = {"do": "save", "files": True, "max_bytes": max_bytes, "limit": "max_save_bytes"}
        order["in_a_twin"] = self._doubt is not None
        saved = await _saves.exchange(supervisor, worker, file, order)
        setback = Setback(self._finished, tuple(saved.lost), tuple(saved.dropped))
        return joined(self.setback, setback)

    async def load(self, file: IO[bytes], after_cell: int) -> Setback:
        """Take over what `save` wrote, before any cell. After a `SaveError`, close the session."""
        return await self._load(*await self._start_in_environment(), file, after_cell)

    async def _load(
        self, supervisor: Supervisor, worker: WorkerHandle, file: IO[bytes], after_cell: int
    ) -> Setback:
        loaded = await _saves.exchange(
            supervisor, worker, file, {"do": "load", "after": after_cell}
        )
        self._finished, self._unsaved = after_cell, loaded.unsaved
        self._context_since = after_cell + 1
        worker.promised = 0 if loaded.unsaved else after_cell
        return Setback(after_cell, tuple(loaded.lost), tuple(loaded.dropped))

    async def start(self) -> tuple[Supervisor, WorkerHandle]:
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
        except OSError as error:
            raise SandboxError(f"No worker can start. {error}") from error
        return supervisor, await self._new_worker(supervisor, wire.START)

    async def _new_worker(self, supervisor: Supervisor, how: bytes) -> WorkerHandle:
        if (worker := supervisor.worker) is None:  # Or an earlier try was cancelled as it waited.
            try:
                worker = supervisor.start_worker(self._options.max_frame_bytes, how, self.link)
            except OSError as error:
                raise SandboxError(f"No worker can start. {error}") from error
            worker.frames.post(self._environment)
            self._doubt, self._lacks_packages = None, False
        if await self._greet(supervisor, worker, _READY_TIMEOUT_S) is None:
            said = b"".join(map(supervisor.pipes.read, supervisor.pipes.ready()))
            cause = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(f"No worker can start. {cause or f'It {worker.cause_of_death}.'}")
        if supervisor.scratch is None:
            await supervisor.has_scratch.wait()
        return worker

    async def _start_in_environment(self) -> tuple[Supervisor, WorkerHandle]:
        supervisor, worker = await self.start()
        if self._doubt is None and not self._lacks_packages:
            return supervisor, worker
        if self._finished:
            await self._move(supervisor, worker)
        else:
            await self._dismiss(supervisor, worker)
        return await self.start()

    async def _dismiss(self, supervisor: Supervisor, worker: WorkerHandle) -> None:
        await supervisor.kill(worker)
        worker.close()
        supervisor.worker = None

    async def _move(self, supervisor: Supervisor, worker: WorkerHandle) -> None:
        """Carry the variables over to a new worker. If that fails, the old one's twin goes on.

        If it is cancelled, that twin takes over too, and the next cell tries again.
        """
        doubt, lacks_packages, limit = self._doubt, self._lacks_packages, "max_checkpoint_bytes"
        why = f"since {doubt}" if doubt else "to get the session's packages"
        order = {"do": "save", "files": False, "in_a_twin": doubt is not None}
        order |= {"max_bytes": getattr(self._options, limit), "limit": limit}
        try:
            with await anyio.to_thread.run_sync(tempfile.TemporaryFile) as file:
                saved = await _saves.exchange(supervisor, worker, file, order)
                with anyio.CancelScope(shield=True):
                    await self._dismiss(supervisor, worker)
                    fresh = await self._new_worker(supervisor, wire.MOVE)
                loaded = await self._load(supervisor, fresh, file, self._finished)
            moved = f"The variables moved to a new worker, {why}."
            self._note(Setback(self._finished, (moved, *saved.lost), tuple(saved.dropped)))
            self._note(loaded)
        except (SandboxError, OSError) as error:
            failure = f"The variables should move to a new worker, {why}, but can't: {error}"
            self._note(Setback(self._finished, (f"{failure.rstrip('.')}.",)))
            await self._fall_back(supervisor, worker)
        except BaseException:
            await self._fall_back(supervisor, worker)
            self._doubt, self._lacks_packages = doubt, lacks_packages
            raise
        self._doubt, self._lacks_packages = None, False

    async def _fall_back(self, supervisor: Supervisor, old: WorkerHandle) -> None:
        if supervisor.worker is old and not old.gone.is_set():
            return
        with anyio.CancelScope(shield=True):
            if supervisor.worker is not None:
                await self._dismiss(supervisor, supervisor.worker)
            ready = await self._wake_twin(supervisor)
        if ready is None:
            self._finished = 0
            self._note(Setback(None, ("All variables are gone.",)))
        else:
            self._note(Setback(self._finished, tuple(ready.lost)))

    async def _wake_twin(self, supervisor: Supervisor) -> Ready | None:
        if self._closed:
            return None
        try:
            twin = supervisor.start_worker(self._options.max_frame_bytes, wire.RESTORE)
        except OSError:
            return None
        twin.frames.post(self._backlog.order())
        return await self._greet(supervisor, twin, _RESTORE_TIMEOUT_S)

    async def _new_supervisor(self) -> Supervisor:
        if self._supervisor is not None:
            await self._supervisor.aclose()
        supervisor = self._supervisor = await self._fork_supervisor()
        self._tasks.start_soon(supervisor.watch, self._mourn)
        if self._options.has_listed_addresses:
            allowed = AllowedAddresses(self._options.net)
            self._connections = Connections(allowed, supervisor.open_network())
            self._tasks.start_soon(self._connections.serve)
        for fd in supervisor.pipes.streams:
            self._tasks.start_soon(self._pump, supervisor, fd)
        if self._closed:
            await supervisor.aclose()
        return supervisor

    async def _greet(
        self, supervisor: Supervisor, worker: WorkerHandle, timeout_s: float
    ) -> Ready | None:
        with anyio.move_on_after(timeout_s), contextlib.suppress(ProtocolError):
            if worker.frames.has_unsent:
                await worker.frames.flush()
            # A cell may have ended, and left its twin, after the host gave up on it.
            if isinstance(ready := await worker.receive(), Ready) and ready.after <= self.cells:
                worker.is_ready, worker.promised = True, ready.after
                return ready
        await self._dismiss(supervisor, worker)
        return None

    async def run(self, turn: Turn) -> None:
        """Run a cell. Cancelling stops it: by an interrupt and, after `grace_s`, by a kill."""
        try:
            if not await self._attempt(turn, may_retry=True):
                await self._attempt(turn, may_retry=False)
            if self._connections is not None:
                await self._connections.explain(turn)
            if self._doubt is not None and not self._closed:  # So this result says what was lost.
                await self._start_in_environment()
        finally:
            if turn.number:
                turn.setback, self.setback = self.setback, None
            turn.unprotected = self._unsaved if self._options.checkpoint else "checkpoints are off"

    async def _attempt(self, turn: Turn, may_retry: bool) -> bool:
        """Return False if the worker turns out to have died before it could read the cell."""
        supervisor, worker = await self._start_in_environment()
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
            worker.interrupt(turn.number)  # At once, so that it unwinds while the host does.
            turn.stop("cancelled", "The cell was cancelled.")
            raise
        finally:
            turn.scope = None
            await self._end(talk, supervisor, done)
        return True

    def _begin(self, turn: Turn, supervisor: Supervisor, worker: WorkerHandle) -> Conversation:
        cell = turn.cell
        turn.number = self.cells = self.cells + 1
        frame = {"id": "run", **turn.source()}
        if not self._finished:
            frame["seed"] = cell.seed
        if cell.display_limits is not None:
            frame["displays"] = cell.display_limits
        if cell.forget:
            frame["forget"] = cell.forget
        if cell.world is not None:
            frame["world"] = cell.world.order()
        if cell.context is not None:
            self._context, self._context_since = cell.context, turn.number
        if self._context_since > self._finished:
            frame["context"] = self._context
        if self._connections is not None:
            self._connections.begin(turn)
        worker.frames.post(frame)
        supervisor.note_busy()
        self._talk = Conversation(turn, worker, supervisor.pipes)
        self._wake_pumps()
        return self._talk

    async def _end(self, talk: Conversation, supervisor: Supervisor, done: Done | None) -> None:
        try:
            if self._connections is not None:
                await self._connections.end()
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
            if done.twin_at is not None:
                self._backlog.add(talk.turn, after=self._finished, twin_at=done.twin_at)
            self._finished, self._unsaved = done.cell, done.unsaved
            talk.worker.promised = 0 if done.unsaved else done.twin_at or done.cell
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
        if dead is not None and dead.left_twin:
            ready = await self._wake_twin(supervisor)
        if ready is not None:
            is_behind = ready.after < self._finished
            undone = [f"What cell {self._finished} did is gone too."] if is_behind else []
            went_back = f"{reason} The variables are as they were after cell {ready.after}."
            self._note(Setback(ready.after, (went_back, *undone, *ready.lost)))
        elif not self._finished and self._options.checkpoint and not supervisor.ended.is_set():
            self._note(Setback(0, (f"{reason} The session is empty, as it was before.",)))
        else:
            why = f" The last cell had no checkpoint: {self._unsaved}." if self._unsaved else ""
            self._note(Setback(None, (f"{reason} All variables are gone.{why}",)))
        self._finished, self._unsaved = 0 if ready is None else ready.after, None
        self._doubt = None if ready is None else ready.doubt or self._doubt

    def _note(self, setback: Setback) -> None:
        """Have the current or the next cell report this."""
        self.setback = joined(self.setback, setback)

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

    def _mourn(self, worker: WorkerHandle) -> None:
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
