"""A worker's lead over its twin: the plain cells since its last checkpoint.

They get no twin of their own, for the one that there is can catch up by running them again. That
gives the worker's state only if nothing else has changed it meanwhile. So a lead begins only in a
process where nothing runs unasked, which no plain cell can alter, and it ends at the first doubt.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import gc
import os
import signal
import sys
from typing import Any

from .stand_ins import replace_function
from .wire import MAX_PLAIN_CELLS

_MAX_CELLS_S = 0.1  # Catching up takes no longer than this.
# A collection ends a lead, and what a worker keeps of each cell's source would soon cause one.
_OBJECTS_BETWEEN_COLLECTIONS = 5000
_MAX_HEAP_CHANGE_BYTES = 16 << 20  # A twin holds on to what the worker has freed.
_SIGNALS = [int(each) for each in signal.valid_signals() if each != signal.SIGIO]


class Lead:
    """It is made just before the fork. Then the worker calls `begin`, and the twin `close` if woken."""

    def __init__(self, twin_at: int, heap: int) -> None:
        self.twin_at, self._heap = twin_at, heap
        self._collections, self._threshold = gc.get_stats(), gc.get_threshold()[0]
        self._cells, self._cells_s = 0, 0.0
        self._descriptors = list(os.pipe())  # The twin alone keeps the end for writing.

    def begin(self) -> None:
        os.close(self._descriptors.pop())
        os.set_blocking(self._descriptors[0], False)
        gc.set_threshold(self._threshold and max(self._threshold, _OBJECTS_BETWEEN_COLLECTIONS))

    def extend(self, heap: int, took_s: float) -> bool:
        """After a plain cell. Return whether that can do without a twin of its own."""
        self._cells, self._cells_s = self._cells + 1, self._cells_s + took_s
        return (
            self._cells <= MAX_PLAIN_CELLS
            and self._cells_s <= _MAX_CELLS_S
            and abs(heap - self._heap) <= _MAX_HEAP_CHANGE_BYTES
            and gc.get_stats() == self._collections  # A collection may have run finalizers.
            and self._twin_lives()
        )

    def _twin_lives(self) -> bool:
        try:
            os.read(self._descriptors[0], 1)
        except BlockingIOError:
            return True
        return False

    def close(self) -> None:
        gc.set_threshold(self._threshold)
        while self._descriptors:
            os.close(self._descriptors.pop())


@functools.cache
def follow_audit_hooks() -> list[Any]:
    """Return a list that gains each one. Call this before any library is imported."""
    hooks, add = [], sys.addaudithook

    def add_and_note(hook: Any) -> None:
        hooks.append(hook)
        add(hook)

    replace_function(sys, "addaudithook", add_and_note)
    return hooks


def has_hooks() -> bool:
    """Whether a signal, or the interpreter itself, might call other code in the middle of a cell."""
    handlers = filter(callable, map(_signal.getsignal, _SIGNALS))
    monitoring = getattr(sys, "monitoring", None)
    return bool(
        any(each is not signal.default_int_handler for each in handlers)
        or sys.gettrace() is not None
        or sys.getprofile() is not None
        or follow_audit_hooks()
        or (monitoring and any(map(monitoring.get_tool, range(6))))
    )
