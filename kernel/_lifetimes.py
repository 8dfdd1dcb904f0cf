"""Starting, swapping and stopping plugins.

Each plugin lives in a task of the kernel's. Other tasks only signal it and wait, so they can do
that in any order, and giving up halfway leaves nothing half done.
"""

import contextlib
import functools
import logging
import math
from typing import TYPE_CHECKING

import anyio
import anyio.abc
import attrs

from cellbus.bus import Envelope, Event

from ._context import Context
from ._errors import PluginError, describe, sole
from ._plugin import Hook, Plugin
from ._registry import Loaded, in_order

if TYPE_CHECKING:
    from ._kernel import Kernel


class PluginFailed(Event):
    """A plugin's lifespan raised after it had started. Its handlers are gone, and its guards refuse."""

    plugin: str
    error: str


@attrs.define
class Lifetimes:
    kernel: "Kernel"
    starting: dict[str, Loaded] = attrs.Factory(dict)

    async def load(self, plugin: Plugin, replace: bool) -> None:
        registry = self.kernel._registry
        if not isinstance(plugin, Plugin):
            in_order([plugin])  # Raises, with advice.
        while (rival := self.starting.get(plugin.name)) is not None:
            await rival.started.wait()
        old = registry.plugins.get(plugin.name)
        if old is not None and not replace:
            raise PluginError(f"Plugin {plugin.name!r} is loaded. To swap it, pass replace=True.")
        self.kernel._check_open()
        registry.check(plugin)
        new = self.starting[plugin.name] = Loaded(plugin.configure())
        if old is not None and old.trouble is None:
            old.trouble = "is being replaced"
        self.kernel._tasks.start_soon(self._live, new, name=f"cellbus plugin {plugin.name}")
        try:
            await new.started.wait()
        finally:
            if not new.started.is_set():
                new.scope.cancel()
        if new.failure is not None:
            reason = f"Plugin {plugin.name!r} failed to start. {describe(new.failure)}"
            raise PluginError(reason) from new.failure
        if old is not None:
            await old.stopped.wait()

    async def load_optional(self, plugin: Plugin) -> None:
        """Load it without the handlers that others have. If it fails, only its guards stay, and refuse."""
        registry = self.kernel._registry
        if plugin.name in registry.plugins:
            logging.getLogger("cellbus").warning(
                "Two plugins are named %r. The first wins.", plugin.name
            )
            return
        try:
            plugin = plugin.configure()
            plugin._handlers = registry.unclaimed(plugin.name, plugin._handlers)
            await self.load(plugin, replace=False)
        except PluginError as error:
            failure = error.__cause__ or error
            failed = registry.plugins[plugin.name] = Loaded(
                plugin, trouble="failed to start", failure=failure
            )
            failed.stopped.set()
            registry.rebuild()
            logging.getLogger("cellbus").warning("%s", ascii(str(error))[1:-1].replace("\\'", "'"))

    def adopt(self, loaded: Loaded, other: Plugin) -> None:
        own = loaded.definition
        own._handlers = self.kernel._registry.unclaimed(own.name, other._handlers)
        own._guards = list(other._guards)
        if not loaded.started.is_set():
            own._subscribers = list(other._subscribers)
        loaded.make_routes()
        self.kernel._registry.rebuild()

    async def unload(self, name: str) -> None:
        registry = self.kernel._registry
        if name not in registry.plugins:
            raise PluginError(f"No plugin {name!r} is loaded. These are: {[*registry.plugins]}.")
        registry.check_unneeded(name)
        await self.remove(name, "was unloaded").stopped.wait()

    def remove(self, name: str, trouble: str) -> Loaded:
        loaded = self.kernel._registry.plugins.pop(name)
        self.kernel._registry.rebuild()
        self._retire(loaded, trouble)
        return loaded

    def _retire(self, loaded: Loaded, trouble: str) -> None:
        for mailbox in loaded.mailboxes:
            self.kernel._bus.detach(mailbox)
        loaded.retire(trouble)

    async def _live(self, loaded: Loaded) -> None:
        plugin, patience_s = loaded.definition, self.kernel._close_timeout_s
        lifespan = plugin._lifespan or (lambda ctx: contextlib.nullcontext())
        failure: BaseException | None = None
        try:
            with loaded.scope:
                loaded.scope.deadline = anyio.current_time() + plugin._start_timeout_s
                async with lifespan(Context(self.kernel, loaded)) as loaded.state:
                    loaded.scope.deadline = math.inf
                    # This is caught here, so that clean-up after a bare `yield` runs in every case.
                    try:
                        await self._serve(loaded)
                    except (PluginError, RuntimeError) as error:
                        failure = error
                    loaded.scope.deadline = anyio.current_time() + patience_s
            if loaded.scope.cancelled_caught:
                limit_s = patience_s if loaded.started.is_set() else plugin._start_timeout_s
                failure = PluginError(f"Its lifespan was stopped, unfinished, within {limit_s:g}s.")
        except (Exception, SystemExit) as error:
            failure = sole(error)
        finally:
            if failure is not None or not loaded.stopping.is_set():
                self._fail(loaded, failure or PluginError("Its lifespan was cancelled."))
            loaded.stopped.set()

    async def _serve(self, loaded: Loaded) -> None:
        self.kernel._check_open()
        self.kernel._registry.check(loaded.definition)  # Others may have come and gone meanwhile.
        async with anyio.create_task_group() as subscribers:
            self._enter(loaded, subscribers)
            await loaded.stopping.wait()
            patience_s = self.kernel._close_timeout_s
            subscribers.cancel_scope.deadline = min(
                anyio.current_time() + patience_s, self.kernel._heard_by
            )
            with anyio.move_on_after(patience_s, shield=True):
                while loaded.calls:
                    await loaded.call_left.wait()

    def _enter(self, loaded: Loaded, subscribers: anyio.abc.TaskGroup) -> None:
        """Take the place of any plugin of the same name. This doesn't yield, so it is atomic."""
        plugin, bus, registry = loaded.definition, self.kernel._bus, self.kernel._registry
        loaded.make_routes()
        if (old := registry.plugins.get(plugin.name)) is not None:
            self._retire(old, "was replaced")
        registry.plugins[plugin.name] = loaded
        registry.rebuild()
        for each in plugin._subscribers:
            mailbox = bus.subscribe(each.hook.name, each.types, each.capacity, each.stall_s)
            loaded.mailboxes.append(mailbox)
            if each.hook.context_parameter is None:
                serve = functools.partial(bus.serve, mailbox, each.hook.function, envelopes=False)
            else:
                deliver = functools.partial(self._deliver, loaded, each.hook)
                serve = functools.partial(bus.serve, mailbox, deliver, envelopes=True)
            subscribers.start_soon(serve, name=f"cellbus subscriber {each.hook.name}")
        del self.starting[plugin.name]
        loaded.started.set()

    async def _deliver(self, loaded: Loaded, hook: Hook, envelope: Envelope[Event]) -> None:
        run = self.kernel._runs.get(envelope.run_id or "")
        await hook(Context(self.kernel, loaded, run, None, envelope), envelope.event)

    def _fail(self, loaded: Loaded, error: BaseException) -> None:
        name, registry = loaded.definition.name, self.kernel._registry
        loaded.failure = error
        if not loaded.started.is_set():
            del self.starting[name]
            if (old := registry.plugins.get(name)) is not None and old.failure is None:
                old.trouble = None
            loaded.started.set()
            return
        logging.getLogger("cellbus").error("Plugin %r failed.", name, exc_info=error)
        self._retire(loaded, f"crashed ({describe(error)})")
        registry.rebuild()
        self.kernel._bus.post(PluginFailed(plugin=name, error=describe(error)))
