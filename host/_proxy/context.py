"""A handler in another process, isolated or remote: its `Context` there, and what that asks of the host."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio.from_thread
import anyio.lowlevel
import attrs

from cellbus.bus import Event, UnknownEvent, stated
from cellbus.kernel import (
    CallError,
    CallFailed,
    Denied,
    LimitExceeded,
    NoHandler,
    Request,
    describe,
)
from cellbus.kernel._threads import Threads

from .classes import classes_named

KERNELS_OWN = (
    "call.*",
    "run.*",
    "events.missed",
    "subscriber.failed",
    "plugin.failed",
    "grant.denied",
)
_KEPT: dict[object, type[CallError]] = {
    cls.status: cls for cls in (Denied, LimitExceeded, NoHandler)
}


def failure_of(error: BaseException) -> dict[str, str]:
    """A handler's error as data. As at the door, another call's error is just a failure."""
    status = error.status if isinstance(error, CallError) and error.call_id is None else "failed"
    return {"error": describe(error), "status": status}


def answer_of(error: CallError) -> dict[str, str]:
    """The error of a call that the host made for a handler, as `ProxyContext.call` reads it."""
    return {"error": str(error), "status": error.status}


def error_of(status: object, message: str) -> CallError:
    return _KEPT.get(str(status), CallFailed)(message)


def event_of(name: str, data: Any) -> Event:
    for cls in classes_named(Event, name):
        return cls.model_validate(data)
    return UnknownEvent(type=name, data=data)


def request_of(name: str, data: Any) -> Request[Any]:
    for cls in classes_named(Request, name):
        return cls.model_validate(data)
    raise CallFailed(f"The host knows no request {name!r}.")


@attrs.define
class ProxyContext:
    """What `Context` offers, as far as it crosses a process."""

    _ask: Callable[..., Awaitable[Any]]
    _threads: Threads
    settings: Any
    state: Any = None
    tags: Mapping[str, str] = attrs.Factory(dict)
    run_id: str | None = None
    call_id: str | None = None
    charges: dict[str, float] = attrs.Factory(dict)
    _token: Any = attrs.Factory(anyio.lowlevel.current_token)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"An isolated or remote plugin has no ctx.{name}.")

    async def call(self, request: Request[Any], *, timeout_s: float | None = None) -> Any:
        fields = {"type": request.__type_name__, "data": stated(request), "timeout_s": timeout_s}
        answer = await self._ask(op="call", **fields)
        if "error" in answer:
            cls = next(
                (c for c in CallError.__subclasses__() if c.status == answer["status"]), CallError
            )
            error = cls(answer["error"])
            error.call_id = "another call's"
            raise error
        validator = request.__traits__.reply
        return answer["reply"] if validator is None else validator.validate_python(answer["reply"])

    async def publish(self, event: Event) -> None:
        await self._ask(op="publish", type=event.__type_name__, data=event)

    def charge(self, amounts: Mapping[str, float] | None = None, /, **meters: float) -> None:
        for meter, amount in {**(amounts or {}), **meters}.items():
            self.charges[meter] = self.charges.get(meter, 0) + amount

    async def run_in_thread(self, function: Callable[[], Any]) -> Any:
        return await self._threads.run(function, lambda event: None)

    def from_thread(self, method: Any, *arguments: Any) -> Any:
        return anyio.from_thread.run(functools.partial(method, *arguments), token=self._token)
