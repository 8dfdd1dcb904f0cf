"""The door that every call passes.

identity -> CallStarted
    -> under cancel scope and deadline { recorded? -> guards -> budget -> dispatched -> handler }
    -> CallFinished
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread
import attrs
from pydantic import ValidationError

from cellbus.bus import (
    RELEASE,
    CallFinished,
    CallStarted,
    Feed,
    JournalError,
    RunResumed,
    Sharer,
    Signal,
    encode,
    is_large,
)

from ._bodies import Body, Keep, body_of, keeper
from ._budget import Budget
from ._call import Call, Node
from ._context import Context
from ._errors import (
    CallCancelled,
    CallError,
    CallFailed,
    CallTimeout,
    Denied,
    describe,
    sole,
)
from ._playback import LIVE, RERUN, Playback
from ._recording import Part
from ._registry import Route
from ._request import Request, snapshot
from ._threads import CancelFlag

if TYPE_CHECKING:
    from ._kernel import Kernel
    from ._run import Run


@attrs.define(eq=False)
class Door:
    """One run's door. `admit` and then `perform` make a call."""

    kernel: "Kernel"
    run: "Run"
    feed: Feed
    root: Node
    open_calls: dict[Call, None] = attrs.Factory(dict)  # In the order in which they started.
    call_ended: Signal = attrs.Factory(Signal)
    shut: bool = False
    playback: Playback | None = None
    silent: bool = False  # While a resumed run repeats what its journal already has.
    _sharer: Sharer = attrs.Factory(Sharer)
    _last_delivery: anyio.Event | None = None

    async def call(
        self,
        parent: Node,
        request: Request[Any],
        flag: CancelFlag | None,
        timeout_s: float | None,
        budget: Mapping[str, float] | None,
    ) -> Any:
        """Make a call in the current task."""
        body = None
        if is_large(request) and isinstance(request, Request):
            journaled = self.kernel._bus.journal is not None
            try:
                body = await anyio.to_thread.run_sync(
                    body_of, request, journaled, self._keeper(), True
                )
            except OSError as error:
                raise CallFailed(f"The request can't be journaled: {error.strerror}.") from error
        call = self.admit(parent, request, timeout_s, budget, body=body)
        return await self.perform(call, flag, timeout_s)

    def _keeper(self) -> Keep:
        journal = self.kernel._bus.journal
        return keeper(None if journal is None else journal.blobs, self.run.id)

    def admit(
        self,
        parent: Node,
        request: Request[Any],
        timeout_s: float | None,
        budget: Mapping[str, float] | None,
        background: bool = False,
        part: Part | None = None,
        body: Body | None = None,
    ) -> Call:
        """Give a call its identity, and announce it. This doesn't yield, so ids follow the code."""
        if not isinstance(request, Request):
            raise TypeError(f"Only an instance of cellbus.Request can be sent, not {request!r}.")
        if timeout_s is not None and not timeout_s >= 0:
            raise ValueError(f"timeout_s must be 0 or more, not {timeout_s!r}.")
        if self.shut or (isinstance(parent, Call) and parent.finished):
            if isinstance(parent, Call):  # Replay must know that this call went unrecorded.
                parent.stopped_by = "self"
            raise CallCancelled("The run is closed." if self.shut else "The caller has ended.")
        budgets = (*parent.budgets, Budget(budget)) if budget else parent.budgets
        body = body or body_of(request, self.kernel._bus.journal is not None)
        request, traits, backend = body.request, request.__traits__, self.kernel._backend
        # A guard's calls are counted apart, since replay leaves them out.
        key = "guard " * parent.guarding + body.digest
        call_id, count = parent.name_child(key := part.record.digest if part else key)
        target = getattr(request, traits.target) if traits.target else None
        kind = traits.kind or "request"
        name = type(request).__name__ if target is None else str(target)
        if self.playback is not None:
            parent_id = parent.id if isinstance(parent, Call) else None
            part = part or self.playback.recording.match(parent_id, key, count, request)
            if part is not None:
                call_id, kind, name = part.id, part.record.kind, part.record.name
        now, scope = backend.current_time(), backend.create_cancel_scope()
        call = Call(call_id, budgets, parent, request, target, kind, name, background, now, scope)
        call.watchers = parent.watchers
        if self.kernel._bus.journal is not None:
            given = {
                "by_guard": parent.guarding,
                "budget": budget and dict(budget),
                "timeout_s": timeout_s,
            }
            call.detail = {
                "request_type": request.__type_name__,
                "request": body.encoded,
                "digest": key,
            }
            call.detail |= {name: value for name, value in given.items() if value}
        if self.playback is not None:
            self.playback.admitted(call, part)
            if part is not None and not part.reopened:
                timeout_s = None  # If it timed out, the recording says so.
        if not self.silent:
            self._announce(call)
        self.open_calls[call] = None
        parent.children.add(call)
        if timeout_s is not None:
            call.start_clock(call.scope, timeout_s)
        if traits.asks_person:
            call.review_waiting()
        elif parent.children_waiting:
            parent.review_waiting()
        return call

    def _announce(self, call: Call) -> None:
        detail, call.detail = call.detail, None
        if detail is not None:
            route = self.kernel._registry.find(call.request, call.target)
            if route is not None and route.handler.replay == "rerun":
                detail["replay"] = "rerun"
            if call.changes:
                detail["changes"] = encode(call.changes)
            detail = self._sharer.shorten(call.id, detail)
        started = CallStarted(
            call_id=call.id,
            parent_id=call.parent_id,
            kind=call.kind,
            name=call.name,
            summary=call.request.call_summary(),
        )
        self.kernel._bus.post(started, self.feed, call.id, detail)
        call.epoch = self.kernel._bus.epoch

    def break_silence(self) -> None:
        self.silent = False
        self.kernel._bus.post(RunResumed(), self.feed, None, {"release": RELEASE})
        for call in self.open_calls:
            self._announce(call)

    async def perform(self, call: Call, flag: CancelFlag | None, timeout_s: float | None) -> Any:
        """Take an admitted call to its end, in the current task."""
        reply = error = None
        try:
            try:
                with call.scope:
                    reply = await (self._answer(call) if flag is None else self._watch(call, flag))
                if call.scope.cancelled_caught:
                    call.stopped_by, error = "self", self._stopped(call, timeout_s)
            except (Exception, SystemExit) as raised:
                was_stopped = call.stopped_by and call.cancel_reason
                error = self._stopped(call, None) if was_stopped else self._failed(call, raised)
            if self.playback is not None:
                reply, error = await self.playback.conclude(call, reply, error)
            if self.kernel._bus.journal is not None and error is None and is_large(reply):
                error = await self._encode_large(call, reply)
        except BaseException:
            call.stopped_by = "caller" if call.parent_id else "self"
            self.finish(call, None, CallCancelled(call.cancel_reason or "Its caller stopped."))
            raise
        error = self.finish(call, reply, error)
        if call.durable or self._last_delivery is not None:
            await self._deliver_in_turn(call)
        if error is not None:
            raise error
        return reply

    async def _encode_large(self, call: Call, reply: Any) -> CallError | None:
        try:
            with anyio.CancelScope(shield=True):  # The handler has done its work.
                call.encoded_reply = await anyio.to_thread.run_sync(
                    lambda: encode(reply, keep=self._keeper())
                )
        except Exception as problem:
            return CallFailed(f"The reply can't be journaled. {describe(problem)}")
        return None

    async def _watch(self, call: Call, flag: CancelFlag) -> Any:
        def stop() -> None:
            call.cancel("The call was cancelled by its flag.")

        def watcher() -> None:
            self.kernel._call_soon(stop)

        flag._watchers.append(watcher)
        try:
            if flag.cancelled:
                stop()
            return await self._answer(call)
        finally:
            flag._watchers.remove(watcher)

    async def _answer(self, call: Call) -> Any:
        bus, registry, traits = self.kernel._bus, self.kernel._registry, call.request.__traits__
        verdict = LIVE if self.playback is None else await self.playback.consult(call)
        if verdict is not LIVE and verdict is not RERUN:
            return verdict
        bus.credit -= 1
        if bus.credit <= 0 and verdict is LIVE:
            await bus.pace(CallStarted, CallFinished)
        if verdict is LIVE:
            await self.kernel._backend.checkpoint_if_cancelled()
        route = call.route = registry.route(call.request, call.target)
        route.plugin.hold(call)
        try:
            if verdict is LIVE and registry.guards:
                await self._ask_guards(call, route)
            if verdict is LIVE and call.budgets and traits.cost:
                for budget in call.budgets:
                    budget.check(traits.cost)
                for budget in call.budgets:
                    budget.charge(traits.cost)
            call.cost = traits.cost
            if verdict is LIVE and bus.journal is not None:
                if bus.journal.failure is not None:
                    raise JournalError(bus.journal.failure)
                reruns = route.handler.replay == "rerun"
                call.durable = not reruns and route.handler.effect != "read"
                if call.durable or reruns:
                    bus.journal.add_dispatch(self.run.id, self.feed.seq, call.id)
                if call.durable:
                    await bus.journal.flush()
            ctx = Context(self.kernel, route.plugin, self.run, call)
            reply = await route.handler.hook(ctx, call.request)
        finally:
            route.plugin.release(call)
        try:
            return reply if traits.reply is None else traits.reply.validate_python(reply)
        except ValidationError as error:
            name = route.handler.hook.name
            raise CallFailed(f"{name} gave a reply of the wrong type. {describe(error)}") from error

    async def _ask_guards(self, call: Call, route: Route) -> None:
        shown = None
        for plugin, guard in self.kernel._registry.guards:
            if not isinstance(call.request, guard.request_type):
                continue
            if guard.target not in (None, call.target):
                continue
            if shown is None:
                preview = route.handler.preview
                shown = call.request if preview is None else preview(snapshot(call.request))
            if (trouble := plugin.trouble) is not None:
                raise Denied(f"The guard {guard.hook.name} can't decide: its plugin {trouble}.")
            plugin.hold(call)
            call.guarding = True
            try:
                ctx = Context(self.kernel, plugin, self.run, call)
                verdict = await guard.hook(ctx, snapshot(shown))
            except (Exception, SystemExit) as error:
                if isinstance(error, Denied) and error.call_id is None:
                    raise
                reason = f"The guard {guard.hook.name} failed, so it refuses. {describe(error)}"
                raise Denied(reason) from error
            finally:
                call.guarding = False
                plugin.release(call)
            if verdict is False:
                raise Denied(f"The guard {guard.hook.name} refused.")
        await self.kernel._backend.checkpoint_if_cancelled()

    @staticmethod
    def _stopped(call: Call, timeout_s: float | None) -> CallError:
        if call.cancel_reason is not None:
            return CallCancelled(call.cancel_reason)
        return CallTimeout(f"The {call.kind} {call.name!r} timed out after {timeout_s:g}s.")

    @staticmethod
    def _failed(call: Call, raised: BaseException) -> CallError:
        """A status describes this call alone. Another call's error is just a reason for failing."""
        error = sole(raised)
        if (
            isinstance(error, CallError)
            and error.call_id is None
            and (error.is_recorded or not isinstance(error, (CallCancelled, CallTimeout)))
        ):
            return error
        failure = CallFailed(describe(error))
        failure.__cause__ = error
        return failure

    def finish(self, call: Call, reply: Any, error: CallError | None) -> CallError | None:
        """Announce a call's end, once. Return its error, which it gains if it can't be stored."""
        if call.finished:
            return error or CallCancelled(call.cancel_reason or "The run is closed.")
        detail: dict[str, Any] | None = None
        if error is not None and error.partial is None:
            error.partial = call.partial
        if self.kernel._bus.journal is not None:
            detail = {"stopped_by": call.stopped_by} if call.stopped_by else {}
            if call.budgets and call.cost:
                detail["cost"] = dict(call.cost)
            try:
                key, value = ("reply", reply) if error is None else ("partial", error.partial)
                detail[key] = call.encoded_reply or encode(value, keep=bytes)
                call.encoded_reply = None
            except Exception as problem:
                error = error or CallFailed(f"The reply can't be journaled. {describe(problem)}")
        if error is not None:
            error.call_id, error.is_recorded = call.id, False
        call.finished = True
        del self.open_calls[call]
        call.parent.children.remove(call)
        if call.waiting:
            call.review_waiting()
        elif call.parent.children_waiting:
            call.parent.review_waiting()
        for child in call.children:
            if not child.background:  # It was made from a thread, which no cancel scope reaches.
                child.cancel("Its caller stopped.")
        finished = CallFinished(
            call_id=call.id,
            parent_id=call.parent_id,
            kind=call.kind,
            name=call.name,
            status="ok" if error is None else error.status,
            elapsed_s=self.kernel._backend.current_time() - call.began,
            error=None if error is None else str(error),
            charges=call.charges,
        )
        if not self.silent:
            self.kernel._bus.post(finished, self.feed, call.id, detail, call.epoch)
        if call.watchers:
            call.tell_watchers(reply, error)
        if self.playback is not None:
            self.playback.ended(call)
        self.call_ended.notify()
        return error

    async def _deliver_in_turn(self, call: Call) -> None:
        """Hold a result until it is on disk, if it must be, and until those before it are out.

        Callers then see results in the journal's order, which keeps their next calls' ids stable.
        """
        earlier, mine = self._last_delivery, anyio.Event()
        self._last_delivery = mine
        journal = self.kernel._bus.journal
        try:
            with anyio.CancelScope(shield=True):
                if call.durable and journal is not None:
                    await journal.flush()
                if earlier is not None:
                    await earlier.wait()
        except JournalError as error:
            raise CallFailed(f"The call's end could not be recorded. {error}") from error
        finally:
            mine.set()
            if self._last_delivery is mine:
                self._last_delivery = None
