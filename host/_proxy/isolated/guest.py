"""An isolated plugin's side: it is loaded here, and its `Context` leads to the host."""

import contextlib
import functools
import os
import socket
from typing import Any

import anyio
import anyio.abc
import attrs

import cellbus.plugins.contracts  # noqa: F401  # Plugins need it, and this is imported before confinement.
from cellbus.kernel import Plugin
from cellbus.kernel._threads import Threads

from ..._config.origins import import_plugin
from ..classes import classes_named
from ..context import ProxyContext
from .link import Link


def main(origin: dict[str, Any], settings: dict[str, Any]) -> None:
    sock = socket.socket(fileno=int(os.environ["CELLBUS_LINK"]))
    anyio.run(Guest(import_plugin(**origin).configure(**settings)).run, sock)


@attrs.define
class Guest:
    plugin: Plugin
    state: Any = None
    link: Link = attrs.field(init=False)
    tasks: anyio.abc.TaskGroup = attrs.field(init=False)
    threads: Threads = attrs.field(init=False)
    _stop: anyio.Event = attrs.field(init=False)

    async def run(self, sock: socket.socket) -> None:
        self.link = Link.on(sock, self._answer)
        self.threads, self._stop = Threads(self.plugin.name, 32), anyio.Event()
        lifespan = self.plugin._lifespan or (lambda ctx: contextlib.nullcontext())
        async with anyio.create_task_group() as self.tasks:
            self.tasks.start_soon(self._serve)
            async with lifespan(self._context({})) as self.state:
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

    def _context(self, asked: dict[str, Any]) -> ProxyContext:
        ask = functools.partial(self.link.ask, ticket=asked.get("ticket"))
        where = {key: asked[key] for key in ("tags", "run_id", "call_id") if key in asked}
        return ProxyContext(ask, self.threads, self.plugin.settings, self.state, **where)

    async def _answer(self, asked: dict[str, Any]) -> Any:
        ctx = self._context(asked)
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
