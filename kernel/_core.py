"""The two things that the kernel itself answers. They are calls, so that they are recorded."""

from datetime import UTC, datetime

from cellbus.bus import HandlerInfo, ListHandlers, ReadClock, copied

from ._plugin import Plugin
from ._registry import Registry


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
                plugin=route.plugin.name,
                effect=route.handler.effect,
                about=copied(dict(route.handler.about)),
            )
            for (request_type, target), route in registry.routes.items()
            if (kind := request_type.__traits__.kind) and request.kind in (None, kind)
        ]
        return sorted(found, key=lambda info: info.target or "")

    return plugin
