"""The door that every call passes.

identity -> CallStarted
    -> under cancel scope and deadline { guards -> budget -> dispatched -> handler }
    -> CallFinished
"""

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio
import attrs
from pydantic import ValidationError

from cellbus.bus import CallFinished, CallStarted, Feed, JournalError, Signal, canonical, encode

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
    _last_delivery: anyio.Event | None = None

    def admit(
        self,
        parent: Node,
        request: Request[Any],
        timeout_s: float | None,
        budget: Mapping[str, float] | None,
        background: bool = False,
    ) -> Call:
        """Give a call its identity, and announce it. This doesn't yield, so ids follow the code."""
        if not isinstance(request, Request):
            raise TypeError(f"Only an instance of cellbus.Request can be sent, not {request!r}.")
        if timeout_s is not None and not timeout_s >= 0:
            raise ValueError(f"timeout_s must be 0 or more, not {timeout_s!r}.")
        if self.shut or (isinstance(parent, Call) and parent.finished):
            raise CallCancelled("The run is closed." if self.shut else "The caller has ended.")
        budgets = (*parent.budgets, Budget(budget)) if budget else parent.budgets
        request, backend = snapshot(request), self.kernel._backend
        traits, type_name, bus = request.__traits__, request.__type_name__, self.kernel._bus
        text = f"{type_name} {canonical(request)}"
        digest = hashlib.blake2s(text.encode(), digest_size=16).hexdigest()
        target = getattr(request, traits.target) if traits.target else None
        kind = traits.kind or "request"
        name = type(request).__name__ if target is None else str(target)
        call_id, now = parent.name_child(digest), backend.current_time()
        scope = backend.create_cancel_scope()
        call = Call(call_id, budgets, parent, request, target, kind, name, background, now, scope)
        detail = None
        if bus.journal is not None:
            detail = {"request_type": type_name, "request": encode(request), "digest": digest}
        started = CallStarted(
            call_id=call_id,
            parent_id=call.parent_id,
            kind=kind,
            name=name,
            summary=request.call_summary(),
        )
        bus.post(started, self.feed, call_id, detail)
        call.epoch = bus.epoch
        self.open_calls[call] = None
        parent.children.add(call)
        if timeout_s is not None:
            call.start_clock(call.scope, timeout_s)
        if traits.asks_person:
            call.review_waiting()
        elif parent.children_waiting:
            parent.review_waiting()
        return call

    async def perform(self, call: Call, flag: CancelFlag | None, timeout_s: float | None) -> Any:
        """Take an admitted call to its end, in the current task."""
        reply = error = None
        try:
            with call.scope:
                reply = await (self._answer(call) if flag is None else self._watch(call, flag))
            if call.scope.cancelled_caught:
                error = self._stopped(call, timeout_s)
        except BaseException as raised:
            if not isinstance(raised, (Exception, SystemExit)):
                self.finish(call, None, CallCancelled(call.cancel_reason or "Its caller stopped."))
                raise
            error = self._failed(call, raised)
        error = self.finish(call, reply, error)
        if call.durable or self._last_delivery is not None:
            await self._deliver_in_turn(call)
        if error is not None:
            raise error
        return reply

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
        bus.credit -= 1
        if bus.credit <= 0:
            await bus.pace(CallStarted, CallFinished)
        await self.kernel._backend.checkpoint_if_cancelled()
        route = call.route = registry.route(call.request, call.target)
        route.plugin.hold(call)
        try:
            if registry.guards:
                await self._ask_guards(call, route)
            if call.budgets and traits.cost:
                for budget in call.budgets:
                    budget.check(traits.cost)
                for budget in call.budgets:
                    budget.charge(traits.cost)
            if bus.journal is not None:
                if bus.journal.failure is not None:
                    raise JournalError(bus.journal.failure)
                if route.handler.effect != "read" and route.handler.replay == "recorded":
                    call.durable = True
                    bus.journal.add_dispatch(self.run.id, self.feed.seq, call.id)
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
            try:
                ctx = Context(self.kernel, plugin, self.run, call)
                verdict = await guard.hook(ctx, snapshot(shown))
            except (Exception, SystemExit) as error:
                if isinstance(error, Denied) and error.call_id is None:
                    raise
                reason = f"The guard {guard.hook.name} failed, so it refuses. {describe(error)}"
                raise Denied(reason) from error
            finally:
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
            and not isinstance(error, (CallCancelled, CallTimeout))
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
            detail = {"charges": call.charges} if call.charges else {}
            try:
                key, value = ("reply", reply) if error is None else ("partial", error.partial)
                detail[key] = encode(value)
            except Exception as problem:
                error = error or CallFailed(f"The reply can't be journaled. {describe(problem)}")
        if error is not None:
            error.call_id = call.id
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
        )
        self.kernel._bus.post(finished, self.feed, call.id, detail, call.epoch)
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
