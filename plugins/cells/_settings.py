"""The settings of the cells plugin, beside those of its workers. docs/cells.md explains each."""

from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from cellbus.sandbox import Options


class CellSettings(Options):
    limit_s: PositiveFloat = 300
    idle_s: PositiveFloat = 3600
    max_sessions: PositiveInt = 256
    max_script_bytes: PositiveInt = 1 << 20
    max_calls_per_cell: PositiveInt = 100_000
    max_calls_per_run: PositiveInt = 1_000_000
    max_batch: PositiveInt = 10_000
    max_concurrent_calls: PositiveInt = 256
    keep_files: Path | None = None
    context: Any = None
    had_grants: bool = False  # Set by replay, if the recorded run had grants that are now withheld.
