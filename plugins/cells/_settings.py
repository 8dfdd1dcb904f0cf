"""The settings of the cells plugin."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from cellbus.sandbox import Options


class CellSettings(Options):
    limit_s: PositiveFloat = 300
    """The time limit of a cell that doesn't state one."""
    max_script_bytes: PositiveInt = 1 << 20
    """A cell's code."""
    max_calls_per_cell: PositiveInt = 100_000
    max_batch: PositiveInt = 10_000
    """The items in one batch."""
    max_concurrent_calls: PositiveInt = 256
    """How many of a batch's calls are open at once. Each of the rest starts as one of these ends."""
    context: Any = None
    """What cells find as `context`, until a `RunCell` gives another."""
