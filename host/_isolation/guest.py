"""An isolated plugin's side: it is loaded here, and its `Context` leads to the host."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import anyio.abc
import anyio.from_thread
import anyio.lowlevel
import attrs

import cellbus.plugins.contracts  # noqa: F401  # Plugins need it, and this is imported before confinement.
from cellbus.bus import Event, stated
from cellbus.kernel import CallError, Plugin, Request
from cellbus.kernel._threads import Threads

from .._origins import import_plugin
from .link import Link, classes_named


def main(origin: dict[str, Any], settings: dict[str, Any]) -> None:
    sock = socket.socket(fileno=int(os.environ["CELLBUS_LINK"]))
    anyio.run(Guest(import_plugin(**origin).configure(**settings)).run, sock)


@attrs.define
class Guest:
    plugin: Plugin
    state: Any = None
    link: Link = attrs.field(init=False)
    tasks: anyio.abc.TaskGroup = attrs.field(init=False)
    token: Any = None
    threads: Threads = attrs.field(init=False)
    _stop: anyio.Event = attrs.field(init=False)

    async def run(self, sock: socket.socket) -> None:
        self.link, self.token = Link.on(sock, self._answer), anyio.lowlevel.current_token()
        self.threads, self._stop = Threads(self.plugin.name, 32), anyio.Event()
        lifespan = self.plugin._lifespan or (lambda ctx: contextlib.nullcontext())
        async with anyio.create_task_group() as self.tasks:
            self.tasks.start_soon(self._serve)
            async with lifespan(GuestContext(self)) as self.state:
                await self.link.ask(op="hello", **self._manifest())
                await self._stop.wait()
            self.tasks.cancel_scope.cancel()

    async def _serve(self) -> None:
        await self.link.serve()
        self._stop.set()

    def _manifest(self) -> dict[str, Any]:
        plugin = self.plugin
        return {
            "handlers": [
                {
                    "type": cls.__type_name__,
                    "target": target,
                    "effect": each.effect,
                    "about": each.about,
                }
                for (cls, target), each in plugin._handlers.items()
            ],
            "hears": [cls.__type_name__ for each in plugin._subscribers for cls in each.types],
            "guards": [each.request_type.__type_name__ for each in plugin._guards],
        }

    async def _answer(self, asked: dict[str, Any]) -> Any:
        ctx = GuestContext(
            self, asked["tags"], asked["run_id"], asked.get("call_id"), asked.get("ticket")
        )
        if asked["op"] == "hear":
            for subscriber in self.plugin._subscribers:
                if cls := next(
                    (c for c in subscriber.types if c.__type_name__ in asked["types"]), None
                ):
                    cls = next((c for c in classes_named(cls, asked["types"][0])), cls)
                    fields = {
                        key: each for key, each in asked["data"].items() if key in cls.model_fields
                    }
                    await subscriber.hook(ctx, cls.model_validate(fields))
            return None
        (request_type, _), handler = next(
            item
            for item in self.plugin._handlers.items()
            if (item[0][0].__type_name__, item[0][1]) == (asked["type"], asked["target"])
        )
        reply = await handler.hook(ctx, request_type.model_validate(asked["request"]))
        return {"reply": reply, "charges": ctx.charges}


@attrs.define
class GuestContext:
    """What `Context` offers a handler, a subscriber or a lifespan, as far as it crosses a process."""

    _guest: Guest
    tags: Mapping[str, str] = attrs.Factory(dict)
    run_id: str | None = None
    call_id: str | None = None
    _ticket: int | None = None
    charges: dict[str, float] = attrs.Factory(dict)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"An isolated plugin has no ctx.{name}.")

    @property
    def settings(self) -> Any:
        return self._guest.plugin.settings

    @property
    def state(self) -> Any:
        return self._guest.state

    async def call(self, request: Request[Any], *, timeout_s: float | None = None) -> Any:
        fields = {"type": request.__type_name__, "request": stated(request), "timeout_s": timeout_s}
        answer = await self._guest.link.ask(op="call", ticket=self._ticket, **fields)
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
        await self._guest.link.ask(
            op="publish", ticket=self._ticket, type=event.__type_name__, data=event
        )

    def charge(self, amounts: Mapping[str, float] | None = None, /, **meters: float) -> None:
        for meter, amount in {**(amounts or {}), **meters}.items():
            self.charges[meter] = self.charges.get(meter, 0) + amount

    async def run_in_thread(self, function: Callable[[], Any]) -> Any:
        return await self._guest.threads.run(function, lambda event: None)

    def from_thread(self, method: Any, *arguments: Any) -> Any:
        return anyio.from_thread.run(functools.partial(method, *arguments), token=self._guest.token)
