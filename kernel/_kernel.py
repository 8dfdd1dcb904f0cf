"""The kernel: a bus, a set of plugins and the runs that use them."""

import contextlib
import math
import os
from collections.abc import AsyncIterator, Mapping

import anyio
import anyio.abc
import anyio.lowlevel

from cellbus.bus import (
    RELEASE,
    Bus,
    BusReader,
    Event,
    Journal,
    JournalError,
    RunFinished,
    RunStarted,
)

from ._core import core
from ._lifetimes import Lifetimes
from ._plugin import Plugin
from ._registry import Registry, in_order
from ._request import Reply, Request
from ._run import Run, status_of
from ._threads import CancelFlag, loop_caller


class Kernel:
    """Made by `open_kernel`. Any task on its event loop may use it; other threads may not."""

    def __init__(
        self, tasks: anyio.abc.TaskGroup, journal: Journal | None, close_timeout_s: float
    ) -> None:
        self._tasks, self._close_timeout_s = tasks, close_timeout_s
        self._bus = Bus(journal)
        self._registry = Registry()
        self._lifetimes = Lifetimes(self)
        self._runs: dict[str, Run] = {}
        self._token, self._call_soon = anyio.lowlevel.current_token(), loop_caller()
        self._backend = self._token.backend_class  # anyio would look it up anew at each use.
        self._heard_by = math.inf  # When subscribers are given up on, once it is closing.
        self._closed = False

    async def load(self, plugin: Plugin, *, replace: bool = False) -> None:
        """Start a plugin, or raise `PluginError` and change nothing.

        With `replace` it takes the place of one of the same name, in one step, once it has started.
        Until then the old one's guards refuse; after, the old one's open calls are cancelled.
        """
        await self._lifetimes.load(plugin, replace)

    async def unload(self, name: str) -> None:
        """Cancel a plugin's calls, let its subscribers catch up, and end its lifespan."""
        await self._lifetimes.unload(name)

    async def publish(self, event: Event) -> None:
        """Publish an event outside any run. This waits only for subscribers that are far behind."""
        if self._closed:
            self._check_open()
        # This is `Bus.publish`, spelled out: one coroutine fewer is a tenth faster.
        bus = self._bus
        bus.post(event)
        bus.credit -= 1
        if bus.credit <= 0:
            await bus.pace(type(event))

    def events(self, *types: type[Event]) -> BusReader:
        """Follow every event, or those of these types, from entry until the kernel closes.

        This never holds up a publisher: a reader 4,096 events behind gets an `EventsMissed`.
        """
        self._check_open()
        return BusReader(self._bus, types)

    async def start_run(
        self, *, tags: Mapping[str, str] | None = None, budget: Mapping[str, float] | None = None
    ) -> Run:
        """Begin a run that lasts until `run.aclose()`, or until the kernel closes."""
        self._bus.credit -= 1
        if self._bus.credit <= 0:
            await self._bus.pace(RunStarted, RunFinished)
        return self._new_run(tags, budget)

    @contextlib.asynccontextmanager
    async def open_run(
        self, *, tags: Mapping[str, str] | None = None, budget: Mapping[str, float] | None = None
    ) -> AsyncIterator[Run]:
        """A run that ends with the block, as failed or cancelled if the block does."""
        run = await self.start_run(tags=tags, budget=budget)
        try:
            yield run
        except BaseException as error:
            with contextlib.suppress(JournalError):  # The kernel raises that when it closes.
                await run._close(status_of(error))
            raise
        await run.aclose()

    def get_run(self, run_id: str) -> Run:
        """The open run with this id, or `KeyError`."""
        if run_id not in self._runs:
            raise KeyError(f"No open run has the id {run_id!r}.")
        return self._runs[run_id]

    async def call(
        self,
        request: Request[Reply],
        *,
        cancel: CancelFlag | None = None,
        timeout_s: float | None = None,
        budget: Mapping[str, float] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Reply:
        """Make one call, in a run of its own. See `Run.call`."""
        async with self.open_run(tags=tags, budget=budget) as run:
            run._is_for_one_call = True
            return await run.call(request, cancel=cancel, timeout_s=timeout_s)

    def _new_run(self, tags: Mapping[str, str] | None, budget: Mapping[str, float] | None) -> Run:
        self._check_open()
        started, id = (
            RunStarted(tags=dict(tags or {}), budget=dict(budget or {})),
            os.urandom(6).hex(),
        )
        run = Run(self, started, id, root=id, seq=0)
        inputs = self._bus.journal and {
            "root": id,
            "release": RELEASE,
            "settings": self._registry.inputs(),
        }
        self._bus.post(started, run._door.feed, None, inputs)
        return run

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("The kernel is closed. Use it inside its `async with` block.")

    async def _close_runs(self) -> None:
        async def close(run: Run) -> None:
            with contextlib.suppress(JournalError):
                await run._close("cancelled" if run._door.open_calls else "ok")

        async with anyio.create_task_group() as closers:
            for run in self._runs.values():
                closers.start_soon(close, run)
                run.cancel("The kernel was closed.")

    async def _close(self) -> None:
        lifetimes, plugins = self._lifetimes, self._registry.plugins
        try:
            await self._close_runs()
            self._heard_by = anyio.current_time() + self._close_timeout_s
            with anyio.move_on_at(self._heard_by):
                await self._bus.wait_until_heard()
            self._closed = True
            await self._close_runs()  # Those that subscribers began meanwhile.
            for loaded in list(lifetimes.starting.values()):
                loaded.scope.cancel()
                await loaded.stopped.wait()
            while plugins:
                needed = {need for each in plugins.values() for need in each.definition.needs}
                last = next(name for name in reversed(plugins) if name not in needed)
                await lifetimes.remove(last, "was unloaded").stopped.wait()
        finally:
            # Something is left only if asyncio cancelled this task outright, past its shield.
            self._closed = True
            for loaded in [*plugins.values(), *lifetimes.starting.values()]:
                loaded.retire("was unloaded")
                loaded.scope.cancel()
            for mailbox in list(self._bus.mailboxes):
                self._bus.detach(mailbox)
            if self._bus.journal is not None:
                self._bus.journal.finish()


@contextlib.asynccontextmanager
async def open_kernel(
    *plugins: Plugin, journal: str | os.PathLike[str] | None = None, close_timeout_s: float = 5
) -> AsyncIterator[Kernel]:
    """Run a kernel with these plugins and no others, and a journal only if one is named.

    Leaving the block closes the runs, lets subscribers catch up and stops the plugins, each before
    those that it needs. Each of those steps gets `close_timeout_s`, also under cancellation.
    """
    optional = [each for each in plugins if getattr(each, "_optional", False)]
    ordered = in_order(each for each in plugins if each not in optional)
    log = None if journal is None else await Journal.open(journal)
    raised: BaseException | None = None
    async with anyio.create_task_group() as tasks:
        kernel = Kernel(tasks, log, close_timeout_s)
        if log is not None:
            tasks.start_soon(log.keep_writing, name="cellbus journal")
        try:
            for plugin in (core(kernel._registry), *ordered):
                await kernel.load(plugin)
            for plugin in optional:
                await kernel._lifetimes.load_optional(plugin)
            yield kernel
        except BaseException as error:
            raised = error  # Raised below, or the task group would wrap it in a group.
        with anyio.CancelScope(shield=True):
            await kernel._close()
    if raised is not None:
        raise raised
    if log is not None and log.failure is not None:
        raise JournalError(log.failure)
