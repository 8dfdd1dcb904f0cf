"""A call's place in its run's tree: its identity, its cancel scope and its deadlines."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from ._budget import Budget
from ._errors import CallError
from ._request import Request

if TYPE_CHECKING:
    from ._playback import Recorded
    from ._registry import Route


# A request, its reply or its error, and the kinds of the calls from it up to the one that watches.
Watcher = Callable[[Request[Any], Any, CallError | None, tuple[str, ...]], object]


@attrs.define(eq=False)
class Node:
    """A run's root, or a call."""

    id: str
    budgets: tuple[Budget, ...]
    children: set["Call"] = attrs.field(factory=set, init=False)
    children_waiting: int = attrs.field(default=0, init=False)
    guarding: bool = attrs.field(default=False, init=False)  # Its guards are being asked.
    watchers: tuple[tuple["Call", Watcher], ...] = attrs.field(default=(), init=False)
    _seen: dict[str, int] = attrs.field(factory=dict, init=False)

    def name_child(self, digest: str) -> tuple[str, int]:
        """A call is known by its parent, its request, and its place among the equal ones."""
        count = self._seen[digest] = self._seen.get(digest, 0) + 1
        return hashlib.blake2s(
            f"{self.id}{digest}{count}".encode(), digest_size=8
        ).hexdigest(), count

    def review_waiting(self) -> None:
        pass


@attrs.define(eq=False)
class Call(Node):
    parent: Node
    request: Request[Any]
    target: str | None
    kind: str
    name: str
    background: bool
    began: float
    scope: anyio.CancelScope
    route: "Route | None" = None
    detail: dict[str, Any] | None = None  # For the journal, until it is announced.
    recorded: "Recorded | None" = None
    changes: dict[str, Any] | None = None
    cost: Mapping[str, float] | None = None
    scripted: bool = False  # Only the recording stops it, at the point where it really stopped.
    stopped_by: str | None = None
    epoch: int = 0
    cancel_reason: str | None = None
    partial: Any = None
    encoded_reply: Any = None  # Of a large one, for the journal.
    charges: dict[str, float] | None = None
    durable: bool = False
    finished: bool = False
    busy: int = 0
    waiting: bool = False  # For a person, and for nothing else.
    clocks: dict[anyio.CancelScope, float] = attrs.Factory(dict)  # While paused, the time left.

    @property
    def parent_id(self) -> str | None:
        return self.parent.id if isinstance(self.parent, Call) else None

    def cancel(self, reason: str) -> None:
        if self.scripted:
            return
        if self.cancel_reason is None and not self.scope.cancel_called:
            self.cancel_reason = reason
        self.scope.cancel()

    def tell_watchers(self, reply: Any, error: CallError | None) -> None:
        for top, watcher in self.watchers:
            kinds, call = [], self
            while call is not top and isinstance(call.parent, Call):
                call = call.parent
                kinds.append(call.kind)
            try:
                watcher(self.request, reply, error, tuple(kinds))
            except Exception:
                logging.getLogger("cellbus").exception("A watcher of calls failed.")

    def start_clock(self, scope: anyio.CancelScope, seconds: float) -> None:
        self.clocks[scope] = seconds
        if not self.waiting or self.request.__traits__.asks_person:
            scope.deadline = anyio.current_time() + seconds

    def time_left(self, scope: anyio.CancelScope) -> float:
        paused = scope.deadline == math.inf
        return max(self.clocks[scope] if paused else scope.deadline - anyio.current_time(), 0)

    def review_waiting(self) -> None:
        """Pause or resume this call's deadlines, and its ancestors', as the tree now stands."""
        asks_person = self.request.__traits__.asks_person
        waiting = not self.finished and (
            asks_person or (not self.busy and 0 < self.children_waiting == len(self.children))
        )
        if waiting == self.waiting:
            return
        self.waiting = waiting
        if not asks_person and not self.finished:  # A question's own deadline is its expiry.
            now = anyio.current_time()
            for scope, left in self.clocks.items():
                self.clocks[scope] = scope.deadline - now
                scope.deadline = math.inf if waiting else now + left
        self.parent.children_waiting += 1 if waiting else -1
        self.parent.review_waiting()
