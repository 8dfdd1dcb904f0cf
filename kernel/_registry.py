"""Which plugins are loaded, and which function answers or guards what. None of this waits."""

import contextlib
import difflib
import graphlib
import logging
from collections.abc import Iterable
from typing import Any

import anyio
import attrs

from cellbus.bus import Mailbox, Signal, encode

from ._call import Call
from ._errors import NoHandler, PluginError
from ._plugin import Address, Guard, Handler, Plugin, clash
from ._request import Request
from ._threads import Threads


@attrs.define(eq=False)
class Loaded:
    """One plugin's life in one kernel."""

    definition: Plugin
    state: Any = None
    trouble: str | None = None  # Why its guards can't decide just now.
    failure: BaseException | None = None
    routes: dict[Address, "Route"] = attrs.Factory(dict)
    # Each takes the place of the named plugin's route, and gives way to any other's.
    stand_ins: dict[Address, tuple[str, "Route"]] = attrs.Factory(dict)
    mailboxes: list[Mailbox] = attrs.Factory(list)
    calls: dict[Call, int] = attrs.Factory(dict)  # Those in its handlers and guards.
    call_left: Signal = attrs.Factory(Signal)
    scope: anyio.CancelScope = attrs.Factory(lambda: anyio.CancelScope(shield=True))
    started: anyio.Event = attrs.Factory(anyio.Event)
    stopping: anyio.Event = attrs.Factory(anyio.Event)
    stopped: anyio.Event = attrs.Factory(anyio.Event)

    def make_routes(self) -> None:
        self.routes = {
            address: Route(self, handler, Threads(handler.hook.name, handler.max_threads))
            for address, handler in self.definition._handlers.items()
        }

    def hold(self, call: Call) -> None:
        self.calls[call] = self.calls.get(call, 0) + 1

    def release(self, call: Call) -> None:
        if holds := self.calls.pop(call) - 1:
            self.calls[call] = holds
        self.call_left.notify()

    def retire(self, trouble: str) -> None:
        """Stop its calls, and tell its task to wind up."""
        self.trouble = trouble
        for call in self.calls:
            call.cancel(f"The plugin {self.definition.name!r} {trouble}.")
        self.stopping.set()


@attrs.frozen
class Route:
    plugin: Loaded
    handler: Handler
    threads: Threads


@attrs.define
class Registry:
    plugins: dict[str, Loaded] = attrs.Factory(dict)
    routes: dict[Address, Route] = attrs.Factory(dict)
    guards: tuple[tuple[Loaded, Guard], ...] = ()

    def check(self, plugin: Plugin) -> None:
        """Raise unless this plugin fits beside the others, in place of any of its name."""
        others = [each.definition for each in self.plugins.values() if each.failure is None]
        in_order([*(other for other in others if other.name != plugin.name), plugin], plugin)

    def unclaimed(self, name: str, handlers: dict[Address, Handler]) -> dict[Address, Handler]:
        """Those that no other plugin has. Each of the rest is reported."""
        free = dict(handlers)
        for address in handlers.keys() & self.routes.keys():
            holder = self.routes[address].plugin
            if (winner := holder.definition.name) != name and address not in holder.stand_ins:
                what = address[1] or address[0].__name__
                message = "Plugins %r and %r both have %a. The first wins."
                logging.getLogger("cellbus").warning(message, winner, name, what)
                del free[address]
        return free

    def check_unneeded(self, name: str) -> None:
        users = [other for other, each in self.plugins.items() if name in each.definition.needs]
        if users:
            raise PluginError(f"{', '.join(map(repr, users))} needs {name!r}. Unload that first.")

    def rebuild(self) -> None:
        """A plugin that crashed loses its handlers and keeps its guards, which then refuse."""
        loaded = self.plugins.values()
        working = [each for each in loaded if each.failure is None]
        self.routes = {key: route for each in working for key, route in each.routes.items()}
        for key, (name, route) in (item for each in working for item in each.stand_ins.items()):
            own = self.routes.setdefault(key, route)
            if own.plugin.definition.name == name and own.handler.replay == "recorded":
                handler = attrs.evolve(own.handler, hook=route.handler.hook)
                self.routes[key] = attrs.evolve(route, handler=handler)
        self.guards = tuple((each, guard) for each in loaded for guard in each.definition._guards)

    def inputs(self) -> dict[str, Any]:
        """For the journal: each plugin's name and, if it has a handler that replay runs, its settings."""

        def settings(plugin: Plugin) -> Any:
            with contextlib.suppress(TypeError):
                if any(each.replay == "rerun" for each in plugin._handlers.values()):
                    return encode(plugin.settings)
            return None

        return {name: settings(each.definition) for name, each in self.plugins.items()}

    def find(self, request: Request[Any], target: str | None) -> Route | None:
        return self.routes.get((type(request), target)) or self.routes.get((type(request), None))

    def route(self, request: Request[Any], target: str | None) -> Route:
        cls = type(request)
        if found := self.find(request, target):
            return found
        for name, each in self.plugins.items():
            if (cls, target) in each.routes or (cls, None) in each.routes:
                raise NoHandler(f"The plugin {name!r}, which would answer, {each.trouble}.")
        if target is None:
            raise NoHandler(f"No loaded plugin handles {cls.__name__}.")
        known = sorted(str(name) for kind, name in self.routes if kind is cls)
        near = difflib.get_close_matches(str(target)[:200], known, 1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        listed = ", ".join(known[:30]) + (", ..." if len(known) > 30 else "")
        kind = request.__traits__.kind or f"{cls.__name__} handler"
        raise NoHandler(f"No {kind} named {target!r}.{hint} There are: {listed or 'none'}.")


def in_order(plugins: Iterable[Plugin], newcomer: Plugin | None = None) -> list[Plugin]:
    """Check that plugins fit together, and return them as given, but each after its needs.

    With a `newcomer`, only its own needs have to be among them.
    """
    by_name: dict[str, Plugin] = {}
    handlers: dict[Address, Handler] = {}
    for plugin in plugins:
        if not isinstance(plugin, Plugin):
            hint = f" Did you mean {plugin.__name__}()?" if hasattr(plugin, "__name__") else ""
            raise PluginError(f"{plugin!r} is not a cellbus.Plugin.{hint}")
        if plugin.name in by_name:
            raise PluginError(f"Two plugins are named {plugin.name!r}.")
        by_name[plugin.name] = plugin
        for address, handler in plugin._handlers.items():
            if handlers.setdefault(address, handler) is not handler:
                raise clash(address, handlers[address].hook, handler.hook)
    for plugin in [newcomer] if newcomer else by_name.values():
        for need in plugin.needs:
            if need not in by_name:
                raise PluginError(f"Plugin {plugin.name!r} needs {need!r}, which isn't loaded.")
    try:
        graphlib.TopologicalSorter({name: each.needs for name, each in by_name.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = " needs ".join(map(repr, reversed(error.args[1])))
        raise PluginError(f"These plugins form a cycle: {cycle}.") from None
    ordered: dict[str, Plugin] = {}

    def visit(name: str) -> None:
        if name in by_name and name not in ordered:
            for need in by_name[name].needs:
                visit(need)
            ordered[name] = by_name[name]

    for name in by_name:
        visit(name)
    return list(ordered.values())
