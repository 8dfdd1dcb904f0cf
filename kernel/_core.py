"""The two things that the kernel itself answers. They are calls, so that they are recorded."""

import copy
from datetime import UTC, datetime
from typing import Any

from cellbus.bus import Message

from ._plugin import Plugin
from ._registry import Registry
from ._request import Effect, Request


class ReadClock(Request[datetime], kind="clock", cost={}):
    """Ask for the time, in UTC."""


class HandlerInfo(Message):
    target: str | None
    plugin: str
    effect: Effect
    about: dict[str, Any]


class ListHandlers(Request[tuple[HandlerInfo, ...]], kind="catalogue", target="kind", cost={}):
    """Ask who answers requests of one kind, such as "tool". The reply is sorted by target."""

    kind: str


def core(registry: Registry) -> Plugin:
    plugin = Plugin("kernel")

    @plugin.handle(ReadClock, effect="read")
    async def read_clock(request: ReadClock) -> datetime:
        return datetime.now(UTC)

    @plugin.handle(ListHandlers, effect="read")
    async def list_handlers(request: ListHandlers) -> list[HandlerInfo]:
        found = [
            HandlerInfo(
                target=target,
                plugin=route.plugin.definition.name,
                effect=route.handler.effect,
                about=copy.deepcopy(dict(route.handler.about)),
            )
            for (request_type, target), route in registry.routes.items()
            if request_type.__traits__.kind == request.kind
        ]
        return sorted(found, key=lambda info: info.target or "")

    return plugin
