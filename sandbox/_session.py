"""A session: cells take turns in one worker, which is replaced if it has to be killed."""

import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.abc

from ._frames import Ask, Done, Frames, ProtocolError, Ready, SandboxError
from ._options import Options
from ._output import Pipes
from ._turn import Turn
from ._worker import Worker

_READY_TIMEOUT_S = 30
_REAP_TIMEOUT_S = 5
# A signal that lands just before a blocking system call doesn't end it, so it is sent again.
_RESEND_S = 0.05


class Session:
    """Its owner lets in one `run` at a time, and ends with `aclose`."""

    def __init__(
        self,
        options: Options,
        tasks: anyio.abc.TaskGroup,
        fork_supervisor: Callable[[], Awaitable[Frames]],
    ) -> None:
        self.cells = 0
        self._options, self._tasks, self._fork_supervisor = options, tasks, fork_supervisor
        self._link: Frames | None = None
        self._link_ended = anyio.Event()
        self._worker: Worker | None = None
        self._is_ready = self._is_fresh = self._closed = False
        self._context: Any = None
        self._turn: Turn | None = None
        self._turn_began: anyio.Event | None = None
        self._news: str | None = None  # What the next cell must be told.
        self._pipes = Pipes()
        for fd in self._pipes.streams:
            tasks.start_soon(self._pump, fd)

    async def run(self, turn: Turn) -> None:
        """Run a cell. Cancelling stops it: by an interrupt and, after `grace_s`, by a kill."""
        while await self._attempt(turn) is False:
            turn.status = turn.error = None

    async def _attempt(self, turn: Turn) -> bool:
        """Return False if the worker turned out to have died before it could read the cell."""
        worker = await self.start()
        was_fresh, done = self._is_fresh, None
        if self._news is not None:
            self._lose(turn, self._news)
        self._begin(turn, worker)
        try:
            with turn.host.move_on_after(turn.cell.limit_s) as turn.scope:
                done = await self._converse(turn, worker)
            if turn.scope.cancelled_caught:
                turn.stop("timeout", f"The cell passed its limit_s of {turn.cell.limit_s:g}s.")
            elif done is None and worker.frames.refused and not turn.asked and not was_fresh:
                await self._kill(worker)
                self.cells -= 1
                return False
            elif done is None:
                await self._kill(worker)
        except ProtocolError as error:
            await self._expel(turn, error)
        except BaseException:
            turn.stop("cancelled", "The cell was cancelled.")
            raise
        finally:
            turn.scope = None
            await self._end(turn, worker, done)
        return True

    async def start(self) -> Worker:
        """Make sure that a worker is ready. Raise `SandboxError` if none can be."""
        if self._closed:
            raise SandboxError("The session is closed.")
        worker = self._worker
        if worker is not None and worker.gone.is_set():
            self._news = f"Between cells, the worker {worker.cause_of_death}."
            self._drop(worker)
        elif worker is not None and self._is_ready:
            return worker
        try:
            if self._link is None:
                self._link, self._link_ended = await self._fork_supervisor(), anyio.Event()
                self._tasks.start_soon(self._watch, self._link, self._link_ended)
            if self._worker is None:
                limit = self._options.max_frame_bytes
                self._worker = Worker(self._link, self._pipes.write_ends, limit)
        except OSError as error:
            raise SandboxError(f"No worker can start. {error}") from error
        worker = self._worker
        with anyio.move_on_after(_READY_TIMEOUT_S), contextlib.suppress(ProtocolError):
            if isinstance(await worker.receive(), Ready):
                self._is_ready = self._is_fresh = True
                return worker
        await self._kill(worker)
        self._drop(worker)
        said = b"".join(map(self._pipes.read, self._pipes.ready())).decode(errors="replace")
        cause = said.strip().rpartition("\n")[2] or f"It {worker.cause_of_death}."
        raise SandboxError(f"No worker can start. {cause}")

    def _begin(self, turn: Turn, worker: Worker) -> None:
        cell = turn.cell
        turn.number = self.cells = self.cells + 1
        frame = {
            "id": "run",
            "cell": turn.number,
            "code": cell.code,
            "filename": cell.filename or f"<cell {turn.number}>",
            "first_line": cell.first_line,
        }
        if self._is_fresh:
            frame["seed"] = cell.seed
        if cell.context is not None:
            self._context = cell.context
        if cell.context is not None or self._is_fresh:
            frame["context"] = self._context
        worker.frames.post(frame)
        self._turn, self._is_fresh, self._news = turn, False, None
        if self._turn_began is not None:
            self._turn_began.set()
            self._turn_began = None

    async def _converse(
        self, turn: Turn, worker: Worker, helpers: anyio.abc.TaskGroup | None = None
    ) -> Done | None:
        """Answer the cell's requests until it is done, or its worker is gone."""
        if worker.frames.has_unsent:
            await worker.frames.flush()
        while (frame := await worker.receive()) is not None:
            if isinstance(frame, Done) and frame.cell == turn.number:
                return frame
            if not isinstance(frame, Ask):
                raise ProtocolError(f"a {frame.type!r} frame out of turn")
            turn.asked = True
            await self._drain(turn)
            if helpers is not None:
                helpers.start_soon(self._answer_aside, turn, worker, frame)
            elif frame.alone:
                await self._answer(turn, worker, frame)
            else:
                return await self._converse_with_threads(turn, worker, frame)
        return None

    async def _converse_with_threads(self, turn: Turn, worker: Worker, first: Ask) -> Done | None:
        """Give each request a task. That is slower, so it waits for a cell that has threads."""
        try:
            async with anyio.create_task_group() as helpers:
                helpers.start_soon(self._answer_aside, turn, worker, first)
                done = await self._converse(turn, worker, helpers)
                helpers.cancel_scope.cancel()
        except* ProtocolError as group:
            raise group.exceptions[0] from None
        return done

    async def _answer_aside(self, turn: Turn, worker: Worker, ask: Ask) -> None:
        with contextlib.nullcontext() if ask.alone else turn.host.busy():
            await self._answer(turn, worker, ask)

    @staticmethod
    async def _answer(turn: Turn, worker: Worker, ask: Ask) -> None:
        reply = await turn.host.ask(ask.op, ask.data)
        if turn.status is None and worker.frames.post({"id": ask.id, **reply}):
            await worker.frames.flush()

    async def _end(self, turn: Turn, worker: Worker, done: Done | None) -> None:
        try:
            if done is None or self._pipes.ready():
                with anyio.CancelScope(shield=True):
                    if done is None and worker is self._worker and turn.number == self.cells:
                        done = await self._stop(turn, worker)
                    await self._drain(turn)
        except BaseException:
            worker.kill()  # asyncio can cancel past a shield, and the cell must not run on.
            raise
        finally:
            self._turn = None
        if done is None:
            return
        turn.changed = tuple(done.changed)
        if turn.status is None:
            turn.status, turn.error = done.status, done.error
            turn.value, turn.answered = done.value, done.answered
        elif done.error is not None:
            turn.error = f"{turn.error}\n{done.error}"

    async def _stop(self, turn: Turn, worker: Worker) -> Done | None:
        """Interrupt the cell, and kill it if that doesn't do. Return its last frame, if any."""
        if worker.gone.is_set():
            reason = f"The worker {worker.cause_of_death}."
            turn.stop("crashed", reason)
        else:
            try:
                if (done := await self._interrupt(turn, worker)) is not None:
                    return done
            except ProtocolError as error:
                await self._expel(turn, error)
                return None
            await self._kill(worker)
            grace_s = self._options.grace_s
            reason = f"The cell didn't stop within grace_s ({grace_s:g}s), so it was killed."
        self._drop(worker)
        self._lose(turn, reason)
        return None

    async def _interrupt(self, turn: Turn, worker: Worker) -> Done | None:
        give_up = anyio.current_time() + self._options.grace_s
        worker.interrupt(turn.number)
        worker.frames.post({"id": "stop", "cell": turn.number})
        while (now := anyio.current_time()) < give_up:
            with anyio.move_on_at(min(give_up, now + _RESEND_S)):
                if worker.frames.has_unsent:
                    await worker.frames.flush()
                while isinstance(frame := await worker.receive(), Ask):
                    pass
                if frame is None or (isinstance(frame, Done) and frame.cell == turn.number):
                    return frame
                raise ProtocolError(f"a {frame.type!r} frame out of turn")
            worker.interrupt(turn.number)
        return None

    async def _kill(self, worker: Worker) -> None:
        worker.kill()
        with anyio.move_on_after(_REAP_TIMEOUT_S, shield=True):
            await worker.gone.wait()
        if not worker.gone.is_set():
            await self._close_link()

    async def _expel(self, turn: Turn, error: ProtocolError) -> None:
        reason = f"The worker sent {error}, so its session was ended."
        turn.stop("crashed", reason)
        await self._close_link()
        self._lose(turn, reason)

    def _drop(self, worker: Worker) -> None:
        worker.close()
        self._worker, self._is_ready = None, False

    @staticmethod
    def _lose(turn: Turn, reason: str) -> None:
        turn.state, turn.lost = "lost", (*turn.lost, f"{reason} All variables are gone.")

    async def _watch(self, link: Frames, ended: anyio.Event) -> None:
        """Hear from the supervisor when a worker has died."""
        try:
            while (report := await link.receive()) is not None:
                self._mourn(report["exit_code"])
        finally:
            if self._link is link:
                self._link = None
                self._mourn(None)
            link.close()
            ended.set()

    def _mourn(self, exit_code: int | None) -> None:
        worker, turn = self._worker, self._turn
        if worker is not None and not worker.gone.is_set():
            worker.exit_code = exit_code
            worker.gone.set()
            if turn is not None and turn.asked:  # No one may be reading its socket just now.
                turn.stop("crashed", f"The worker {worker.cause_of_death}.")

    async def _pump(self, fd: int) -> None:
        """Pass output on as it comes. What comes between cells waits for the next one."""
        with contextlib.suppress(anyio.ClosedResourceError):
            while not self._closed:
                await anyio.wait_readable(fd)
                if self._turn is not None:
                    await self._drain(self._turn)
                elif not self._closed:
                    self._turn_began = self._turn_began or anyio.Event()
                    await self._turn_began.wait()

    async def _drain(self, turn: Turn) -> None:
        for fd in self._pipes.ready():
            if self._turn is not turn or self._closed:
                return
            data, room = self._pipes.read(fd), turn.max_output_bytes - turn.output_bytes
            if room < 0 or not data:
                continue
            text = self._pipes.decode(fd, data[:room])
            if not turn.spend_output(len(data)):
                self._pipes.forget_partial_characters()
                text += f"\n[output cut: it passed max_output_bytes ({turn.max_output_bytes})]\n"
            if text:
                turn.output[self._pipes.streams[fd]].append(text)
                await turn.host.print(self._pipes.streams[fd], text)

    async def _close_link(self) -> None:
        """End the supervisor, which first ends everything below it and removes the scratch folder."""
        if (link := self._link) is not None:
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_WR)
            with anyio.move_on_after(_REAP_TIMEOUT_S, shield=True):
                await self._link_ended.wait()
            self._link = None
            link.close()
        if self._worker is not None:
            self._worker.gone.set()
            self._drop(self._worker)

    async def aclose(self) -> None:
        """End all of the session's processes. A cell that is running comes back as crashed."""
        if self._turn is not None:
            self._turn.stop("crashed", "The session was closed.")
            self._lose(self._turn, "The session was closed.")
        self._closed = True
        self._pipes.close()
        if self._turn_began is not None:
            self._turn_began.set()
        await self._close_link()
