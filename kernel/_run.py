"""Runs: one job or one conversation, and all that belongs to it."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic

import anyio

from cellbus.bus import Event, Feed, FeedReader, RunFinished, RunStarted, RunStatus

from ._budget import Budget
from ._call import Call, Node
from ._door import Door
from ._errors import CallCancelled, CallError
from ._recording import Part
from ._request import Reply, Request
from ._threads import CancelFlag

if TYPE_CHECKING:
    from ._kernel import Kernel


class CallHandle(Generic[Reply]):
    """A call that goes on in a task of its run's."""

    _reply: Reply

    def __init__(self, call: Call) -> None:
        self.call_id = call.id
        self._call = call
        self._done = anyio.Event()
        self._error: CallError | None = None
        self._callbacks: list[Callable[[Reply | None, CallError | None], object]] = []

    def when_done(self, callback: Callable[[Reply | None, CallError | None], object]) -> None:
        """Have this called with the reply or the error, at the moment when the call has ended."""
        self._callbacks.append(callback)
        if self._done.is_set():
            self._finish()

    def _finish(self) -> None:
        self._done.set()
        while self._callbacks:
            try:
                self._callbacks.pop(0)(getattr(self, "_reply", None), self._error)
            except Exception:
                logging.getLogger("cellbus").exception("A when_done callback failed.")

    def cancel(self) -> None:
        """Stop the call, if it hasn't ended. Call this on the event loop."""
        self._call.cancel("The call was cancelled by its handle.")

    async def result(self) -> Reply:
        """Wait for the reply, or raise the call's error. Giving up on this cancels nothing."""
        await self._done.wait()
        if self._error is not None:
            raise self._error
        return self._reply


class Run:
    """Owns its calls, its budget and whatever plugins keep for it. Any task may use or close it."""

    def __init__(self, kernel: "Kernel", started: RunStarted, id: str, root: str, seq: int) -> None:
        self.id = id
        self.tags: Mapping[str, str] = MappingProxyType(dict(started.tags))
        self._kernel = kernel
        budgets = (Budget(started.budget),) if started.budget else ()
        self._door = Door(kernel, self, Feed(id, self.tags, seq), Node(root, budgets))
        self._is_for_one_call = False
        self._states: dict[object, Any] = {}
        self._clean_ups: list[Callable[[], Awaitable[object]]] = []
        kernel._runs[id] = self

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    async def call(
        self,
        request: Request[Reply],
        *,
        cancel: CancelFlag | None = None,
        timeout_s: float | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> Reply:
        """Send a request, and return its reply or raise a `CallError`.

        Guards and handler run in the current task, so its context variables and its cancellation
        reach them. `budget` binds this call and all below it, beside the run's own.
        """
        reply: Reply = await self._door.call(self._door.root, request, cancel, timeout_s, budget)
        return reply

    def start(
        self,
        request: Request[Reply],
        *,
        cancel: CancelFlag | None = None,
        timeout_s: float | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> CallHandle[Reply]:
        """Make the same call in a task of the run's. Closing the run cancels it."""
        return self._start(self._door.root, request, cancel, timeout_s, budget)

    def _start(
        self,
        parent: Node,
        request: Request[Reply],
        cancel: CancelFlag | None,
        timeout_s: float | None,
        budget: Mapping[str, float] | None,
        *,
        last: bool = False,
        part: Part | None = None,
    ) -> CallHandle[Reply]:
        call = self._door.admit(parent, request, timeout_s, budget, True, part)
        self._is_for_one_call |= last
        handle: CallHandle[Reply] = CallHandle(call)

        async def perform() -> None:
            # Only the call's own scope stops it, so that there is always a reason to give.
            with anyio.CancelScope(shield=True):
                try:
                    handle._reply = await self._door.perform(call, cancel, timeout_s)
                except CallError as error:
                    handle._error = error
                except anyio.get_cancelled_exc_class():  # asyncio's, from a cancelled future.
                    handle._error = CallCancelled("Its task was cancelled.")
                finally:
                    handle._finish()
                if last:
                    await self._close(status_of(handle._error))

        self._kernel._tasks.start_soon(perform, name=f"cellbus call {call.name}")
        return handle

    def events(self, *types: type[Event], after: int | None = None) -> FeedReader:
        """Follow this run's events until it ends: from now on, or those with `seq` above `after`.

        This never holds up a publisher. With a journal it misses nothing. Without one, a reader
        more than 4,096 events behind gets an `EventsMissed`.
        """
        feed = self._door.feed
        return FeedReader(
            feed, self._kernel._bus.journal, types, feed.seq if after is None else after
        )

    async def aclose(self) -> None:
        """Cancel the run's calls, wait a bounded time for them, and release all that it holds."""
        await self._close("ok")

    def cancel(self, reason: str = "The run's calls were cancelled.") -> None:
        """Cancel the calls that are open now. The run stays open, with its sessions."""
        if self._door.playback is not None:
            self._door.playback.halt()
        for call in self._door.open_calls:
            call.cancel(reason)

    async def _close(self, status: RunStatus) -> None:
        door, kernel = self._door, self._kernel
        if door.shut:
            while not door.feed.ended:
                await door.feed.grew.wait()
            return
        door.shut = True
        self.cancel("The run was closed.")
        try:
            if door.open_calls:
                with anyio.move_on_after(kernel._close_timeout_s, shield=True):
                    while door.open_calls:
                        await door.call_ended.wait()
            while self._clean_ups:
                with anyio.move_on_after(kernel._close_timeout_s, shield=True):
                    try:
                        await self._clean_ups.pop()()
                    except Exception:
                        logging.getLogger("cellbus").exception("Closing run %s failed.", self.id)
        finally:
            for call in reversed(list(door.open_calls)):
                call.stopped_by = "self"
                door.finish(call, None, CallCancelled("The run closed before its handler stopped."))
            if not door.silent:
                kernel._bus.post(RunFinished(status=status), door.feed, None, {})
            door.feed.grew.notify()
            door.feed.ended = True
            del kernel._runs[self.id]
        if kernel._bus.journal is not None:
            with anyio.CancelScope(shield=True):
                await kernel._bus.journal.flush()


def status_of(error: BaseException | None) -> RunStatus:
    if error is None:
        return "ok"
    stopped = isinstance(error, CallCancelled) or not isinstance(error, Exception)
    return "cancelled" if stopped else "failed"
