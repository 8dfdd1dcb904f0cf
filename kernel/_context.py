"""What a plugin's function can do and know."""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import anyio.from_thread
import attrs

from cellbus.bus import Envelope, Event, Feed, RunFiles

from ._budget import checked
from ._call import Call, Watcher
from ._request import Effect, Reply, Request, snapshot
from ._threads import CancelFlag

if TYPE_CHECKING:
    from ._kernel import Kernel
    from ._playback import Recorded
    from ._plugin import Plugin
    from ._registry import Loaded
    from ._run import CallHandle, Run

T = TypeVar("T")


@attrs.frozen
class Ancestor:
    """A call above this one."""

    call_id: str
    kind: str
    name: str
    _request: Request[Any]

    @property
    def request(self) -> Request[Any]:
        return snapshot(self._request)


@attrs.define(eq=False, repr=False)
class Context:
    """Given to any handler, guard, subscriber or lifespan that asks for it.

    Use it on the kernel's event loop; from a thread, go through `from_thread`. In a subscriber or
    a lifespan there is no current call, and each call that it makes is a run of its own.
    """

    __is_cellbus_context__ = True

    _kernel: "Kernel"
    _plugin: "Loaded"
    _run: "Run | None" = None
    _call: Call | None = None
    _heard: Envelope[Event] | None = None

    @property
    def settings(self) -> Any:
        """The plugin's validated settings."""
        return self._plugin.definition.settings

    @property
    def state(self) -> Any:
        """What the plugin's lifespan yielded."""
        return self._plugin.state

    def state_of(self, name: str) -> Any:
        """What another plugin's lifespan yielded, or None if it isn't loaded. See `needs`."""
        other = self._kernel._registry.plugins.get(name)
        return None if other is None else other.state

    @property
    def tags(self) -> Mapping[str, str]:
        """The run's tags."""
        source = self._run or self._heard
        return {} if source is None else source.tags

    @property
    def run_id(self) -> str | None:
        if self._heard is not None:
            return self._heard.run_id
        return None if self._run is None else self._run.id

    @property
    def journal(self) -> Path | None:
        """The kernel's journal, so that a plugin can keep it out of what it grants."""
        journal = self._kernel._bus.journal
        return None if journal is None else journal.path

    @property
    def files(self) -> RunFiles:
        """Where to put large bytes for a reply, and what is kept with the run."""
        journal = self._kernel._bus.journal
        return RunFiles(None if journal is None else journal.blobs, self.run_id)

    @property
    def is_only_call(self) -> bool:
        """Whether the run was opened for one call, as by `Kernel.call`, and ends with it."""
        return self._run is not None and self._run._is_for_one_call

    @property
    def call_id(self) -> str:
        return self._current.id

    @property
    def recorded(self) -> "Recorded | None":
        """In a rerun handler, the recorded call that this one repeats, if it does."""
        return self._current.recorded

    @property
    def envelope(self) -> Envelope[Event] | None:
        """In a subscriber, that of the event."""
        return self._heard

    @property
    def effect(self) -> Effect:
        """The effect that this call's handler declared."""
        assert self._current.route is not None
        return self._current.route.handler.effect

    @property
    def ancestry(self) -> tuple[Ancestor, ...]:
        """The calls above this one, the outermost first."""
        above, call = [], self._current.parent
        while isinstance(call, Call):
            above.append(Ancestor(call.id, call.kind, call.name, call.request))
            call = call.parent
        return tuple(reversed(above))

    @property
    def remaining_s(self) -> float | None:
        """The time until the nearest deadline of this call or an open one above it, if any."""
        lefts, call = [], self._call
        while isinstance(call, Call):
            lefts += [call.time_left(scope) for scope in call.clocks if not call.finished]
            call = call.parent  # type: ignore[assignment]
        return min(lefts, default=None)

    @property
    def remaining_budget(self) -> dict[str, float]:
        """For each meter, the least that any budget above this call has left."""
        left: dict[str, float] = {}
        for budget in self._current.budgets:
            for meter, limit in budget.limits.items():
                left[meter] = min(
                    left.get(meter, limit), max(limit - budget.spent.get(meter, 0), 0)
                )
        return left

    def time_left(self, scope: anyio.CancelScope) -> float:
        """The seconds left on a scope that `move_on_after` gave, paused or not."""
        return self._current.time_left(scope)

    @property
    def _current(self) -> Call:
        if self._call is None:
            raise RuntimeError("Only a handler or a guard has a current call.")
        return self._call

    async def call(
        self,
        request: Request[Reply],
        *,
        cancel: CancelFlag | None = None,
        timeout_s: float | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> Reply:
        """Make a call below this one, in the current task. See `Run.call`."""
        if self._call is None or self._run is None:
            return await self._kernel.call(
                request, cancel=cancel, timeout_s=timeout_s, budget=budget, tags=self.tags
            )
        reply: Reply = await self._run._door.call(self._call, request, cancel, timeout_s, budget)
        return reply

    def start(
        self,
        request: Request[Reply],
        *,
        cancel: CancelFlag | None = None,
        timeout_s: float | None = None,
        budget: Mapping[str, float] | None = None,
    ) -> "CallHandle[Reply]":
        """Start a call below this one. The run owns it, so it may outlive this call."""
        if self._call is None or self._run is None:
            run = self._kernel._new_run(self.tags, None)
            return run._start(run._door.root, request, cancel, timeout_s, budget, last=True)
        return self._run._start(self._call, request, cancel, timeout_s, budget)

    async def publish(self, event: Event) -> None:
        """Publish an event in this run and call, or outside any once the run has ended."""
        if self._run is None or not self._run._door.silent:
            await self._kernel._bus.publish(event, *self._place())

    def _place(self) -> tuple[Feed | None, str | None]:
        if self._run is None or self._run._door.feed.ended:
            return None, None
        return self._run._door.feed, None if self._call is None else self._call.id

    def charge(self, amounts: Mapping[str, float] | None = None, /, **meters: float) -> None:
        """Charge what is known only afterwards, such as ``tokens=812``, to every budget above.

        This call keeps its reply. If a budget is overdrawn, the calls after it are refused.
        """
        call, spent = self._current, checked({**(amounts or {}), **meters})
        for budget in call.budgets:
            budget.charge(spent)
        before = call.charges or {}
        call.charges = before | {meter: before.get(meter, 0) + n for meter, n in spent.items()}

    def set_partial(self, value: object) -> None:
        """Say what was done so far. If the call ends in a `CallError`, this is its `partial`."""
        self._current.partial = value

    def watch(self, watcher: Watcher) -> None:
        """Have this called at the end of this call, and of each that is made below it from now on.

        It gets the request, the reply, the error, and the kinds of the calls above that one, the
        nearest first, as far as this one. It must change none of them.
        """
        self._current.watchers += ((self._current, watcher),)

    def open_run(
        self, *, tags: Mapping[str, str] | None = None, budget: Mapping[str, float] | None = None
    ) -> contextlib.AbstractAsyncContextManager["Run"]:
        """For a lifespan or a subscriber that has work of its own. See `Kernel.open_run`."""
        if self._call is not None:
            raise RuntimeError("A call's work stays in its own run. Use ctx.call or ctx.start.")
        return self._kernel.open_run(tags=tags, budget=budget)

    def adopt(self, plugin: "Plugin") -> None:
        """Take another plugin's handlers and guards in place of this one's own, in one step.

        It is for a plugin that learns what it offers only once it runs. Before its lifespan has
        yielded, it takes the subscribers too. A target that another plugin has stays with that one.
        """
        self._kernel._lifetimes.adopt(self._plugin, plugin)

    def for_run(self, make: Callable[[], T]) -> T:
        """This plugin's own state for this run: what `make` returned when it was first asked for."""
        if self._run is None:
            raise RuntimeError("This context belongs to no run.")
        key, states = (self._plugin, make), self._run._states
        if key not in states:
            states[key] = make()
        state: T = states[key]
        return state

    def on_run_close(self, clean_up: Callable[[], Awaitable[object]]) -> None:
        """Have this awaited when the run closes, after its calls have ended."""
        if self._run is None:
            raise RuntimeError("This context belongs to no run.")
        self._run._clean_ups.append(clean_up)

    def move_on_after(self, seconds: float) -> anyio.CancelScope:
        """Like anyio's, but it pauses as a deadline does, while the call waits for a person."""
        scope = self._kernel._backend.create_cancel_scope()
        self._current.start_clock(scope, seconds)
        return scope

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Say that this call works on beside its children, so that its deadlines don't pause."""
        call = self._current
        call.busy += 1
        call.review_waiting()
        try:
            yield
        finally:
            call.busy -= 1
            call.review_waiting()

    async def run_in_thread(self, function: Callable[[], T]) -> T:
        """Run a blocking function in one of this handler's threads.

        Cancelling returns at once, and abandons the thread: see `ThreadAbandoned`.
        """
        assert self._current.route is not None
        return await self._current.route.threads.run(
            function, lambda event: self._kernel._bus.post(event, *self._place())
        )

    def from_thread(self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        """From another thread, run ``await method(*arguments)`` on the loop, and wait for it."""
        return anyio.from_thread.run(method, *arguments, token=self._kernel._token)
