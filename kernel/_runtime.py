"""What one kernel's runs and plugins share. `Kernel`, `Run` and `Context` are faces on it."""

import math
from typing import Any

import anyio.abc
import anyio.lowlevel

from cellbus.bus import Bus, Journal, loop_caller

from ._registry import Registry


class Runtime:
    def __init__(
        self, tasks: anyio.abc.TaskGroup, journal: Journal | None, close_timeout_s: float
    ) -> None:
        self.tasks, self.close_timeout_s = tasks, close_timeout_s
        self.bus, self.registry = Bus(journal), Registry()
        self.token, self.call_soon = anyio.lowlevel.current_token(), loop_caller()
        self.backend = self.token.backend_class  # anyio would look it up anew at each use.
        self.heard_by = math.inf  # When subscribers are given up on, once it is closing.
        self.is_closed = False

        class Clock(type(self.backend.create_cancel_scope())):  # type: ignore[misc]
            """A cancel scope that leaves its call's `clocks` when its block ends."""

            def __exit__(self, *error: object) -> Any:
                self.clocks.pop(self, None)
                return super().__exit__(*error)

        self.new_clock = Clock

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("The kernel is closed. Use it inside its `async with` block.")
