"""The two things that the kernel itself answers. They are calls, so that they are recorded."""

from datetime import UTC, datetime
from typing import Any

from cellbus.bus import Message

from ._plugin import Plugin
from ._registry import Registry
from ._request import Effect, Request, copied


class ReadClock(Request[datetime], kind="clock", cost={}):
    """Ask for the time, in UTC."""


class HandlerInfo(Message):
    kind: str
    target: str | None
    plugin: str
    effect: Effect
    about: dict[str, Any]


class ListHandlers(Request[tuple[HandlerInfo, ...]], kind="catalogue", cost={}):
    """Ask who answers requests of one kind, such as "tool", or of any. The reply is sorted by target."""

    kind: str | None = None


def core(registry: Registry) -> Plugin:
    plugin = Plugin("kernel")

    @plugin.handle(ReadClock, effect="read")
    async def read_clock(request: ReadClock) -> datetime:
        return datetime.now(UTC)

    @plugin.handle(ListHandlers, effect="read")
    async def list_handlers(request: ListHandlers) -> list[HandlerInfo]:
        found = [
            HandlerInfo(
                kind=kind,
                target=target,
                plugin=route.plugin.definition.name,
                effect=route.handler.effect,
                about=copied(dict(route.handler.about)),
            )
            for (request_type, target), route in registry.routes.items()
            if (kind := request_type.__traits__.kind) and request.kind in (None, kind)
        ]
        return sorted(found, key=lambda info: info.target or "")

    return plugin
