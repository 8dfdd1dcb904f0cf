"""The host's stand-ins for the handlers that workers offer."""

import fnmatch
from typing import Any

import attrs

from cellbus.bus import decode, encode, stated
from cellbus.kernel import CallError, CallFailed, CallUncertain, Context, Denied, Plugin, Request
from cellbus.kernel._registry import Route
from cellbus.kernel._threads import Threads
from cellbus.plugins.contracts import CallTool, QueryModel

from ..classes import classes_named
from ..context import KERNELS_OWN, answer_of, error_of, event_of, failure_of, request_of
from .dispatch import Dispatcher
from .wire import Catalogue, Offer

_MAX_TRIES = 3  # A call that kills its worker must not take the whole pool.


@attrs.define
class StandIns:
    _ctx: Context
    dispatcher: Dispatcher = attrs.field(init=False)
    _known: dict[tuple[str, str | None], "_StandIn"] = attrs.Factory(dict)

    def add(self, queue: str, catalogue: Catalogue) -> None:
        """One stays when its workers have gone, so that its calls wait for the next."""
        loaded, offered = self._ctx._plugin, Plugin("remote")
        for offer in catalogue.offers:
            known = self._known.get((offer.type, offer.target))
            if known is None or (known.offer.plugin, known.offer.effect) != (
                offer.plugin,
                offer.effect,
            ):
                known = self._known[offer.type, offer.target] = _StandIn(self.dispatcher, offer)
            known.offer = offer
            known.queues.add(queue)
            for cls in filter(_may_leave, classes_named(Request, offer.type)):
                about = decode(offer.about)
                offered.handle(cls, target=offer.target, effect=offer.effect, about=about)(
                    known.call
                )
                handler = offered._handlers[cls, offer.target]
                route = Route(loaded, handler, Threads(handler.hook.name, 1))
                loaded.stand_ins[cls, offer.target] = offer.plugin, route
        self._ctx._kernel._registry.rebuild()


def _may_leave(cls: type[Request[Any]]) -> bool:
    """Approvals, and the other requests that cellbus's own plugins exchange, stay with the host."""
    return cls in (CallTool, QueryModel) or not cls.__module__.startswith("cellbus.")


@attrs.define
class _StandIn:
    dispatcher: Dispatcher
    offer: Offer
    queues: set[str] = attrs.Factory(set)

    async def call(self, request: Request[Any], ctx: Context) -> Any:
        offer = self.offer
        if offer.has_guards and offer.plugin not in ctx._kernel._registry.plugins:
            raise Denied(f"Plugin {offer.plugin!r} has guards, so the host must load it too.")
        work = {
            "do": "handle",
            "type": offer.type,
            "target": offer.target,
            "request": encode(stated(request)),
            "needs_leave": ctx.effect != "read" or offer.effect != "read",
            "tags": dict(ctx.tags),
            "run_id": ctx.run_id,
            "call_id": ctx.call_id,
        }
        for _ in range(_MAX_TRIES):
            attempt, ticket = _Attempt(ctx), await self.dispatcher.submit(self.queues, work)
            try:
                await ticket.attend(attempt.answer)
            finally:
                ticket.close()
            if ticket.result is not None:
                return _reply(decode(ticket.result), ctx)
            if attempt.may_have_acted:
                raise CallUncertain(
                    "The worker went away after the call had begun. It may have taken effect, "
                    "so it was not sent again."
                )
        raise CallFailed(f"{_MAX_TRIES} workers in turn went away with this call.")


def _reply(result: Any, ctx: Context) -> Any:
    if result.get("charges"):
        ctx.charge(result["charges"])
    if "error" in result:
        raise error_of(result.get("status"), str(result["error"]))
    return result["reply"]


@attrs.define
class _Attempt:
    ctx: Context
    may_have_acted: bool = False

    async def answer(self, question: Any) -> Any:
        try:
            match decode(question):
                case {"op": "begin"}:
                    self.may_have_acted = True
                    return {}
                case {"op": "publish", "type": str(name), "data": data} if not any(
                    fnmatch.fnmatchcase(name, each) for each in KERNELS_OWN
                ):
                    await self.ctx.publish(event_of(name, data))
                    return {}
                case {"op": "call", "type": str(name), "data": data, "timeout_s": timeout_s}:
                    self.may_have_acted = True  # Its caller reads, but this may write.
                    reply = await self.ctx.call(request_of(name, data), timeout_s=timeout_s)
                    return {"reply": encode(reply)}
            raise Denied("A worker may not ask for that.")
        except CallError as error:
            return answer_of(error)
        except (TypeError, ValueError) as error:
            return failure_of(error)
