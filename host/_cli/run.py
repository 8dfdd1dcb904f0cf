"""Commands that run something: the run is followed as it goes, and Ctrl-C cancels it."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
import attrs

from cellbus.bus import FeedReader, JournalError
from cellbus.kernel import CallCancelled, CallError, CancelFlag, Plugin, Request, open_kernel
from cellbus.plugins.scripts import RunScript

from .._config import Config
from .._host import with_standard
from . import inputs
from .displays import JsonDisplay, PlainDisplay

Display = JsonDisplay | PlainDisplay
_EXIT_STATUS = {"ok": 0, "failed": 1, "cancelled": 130}


def run_script(
    file: Path,
    limit_s: float | None,
    context: Path | None,
    plugins: Sequence[Path],
    as_json: bool,
    quiet: bool,
    **flags: Any,
) -> None:
    display = _display(as_json, quiet)
    # With --json, stdout is ours alone, whatever plugins print.
    with (
        inputs.one_line_errors(),
        contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout),
    ):
        config = inputs.configure(**flags)
        everything = with_standard(config, [*map(inputs.load_plugin, plugins, range(len(plugins)))])
        limits: Any = next(each for each in everything if each.name == "cells").settings
        request = RunScript(
            source=inputs.read_script(file, limits.max_script_bytes),
            filename=os.fsencode(file).decode(errors="replace"),
            limit_s=limit_s,
            context=context and inputs.read_context(context, limits.max_value_bytes),
        )
        status = anyio.run(_Job(config, everything, display).run, request)
    sys.exit(_EXIT_STATUS[status])


def _display(as_json: bool, quiet: bool) -> Display:
    if as_json:
        return JsonDisplay(sys.stdout)
    if quiet or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return PlainDisplay(sys.stdout, quiet=quiet)
    from .live import LiveDisplay

    return LiveDisplay(sys.stdout)


@attrs.define
class _Job:
    config: Config
    plugins: list[Plugin]
    display: Display
    stop: CancelFlag = attrs.Factory(CancelFlag)

    async def run(self, request: Request[Any]) -> str:
        status, result, problem = "ok", None, None
        async with open_kernel(*self.plugins, journal=self.config.journal_path) as kernel:
            with _cancelled_by_signals(self.stop):
                async with anyio.create_task_group() as tasks:
                    try:
                        async with kernel.open_run() as run:
                            tasks.start_soon(self._follow, run.events(after=0))
                            result = await run.call(request, cancel=self.stop)
                    except CallCancelled:
                        status = "cancelled"
                    except (CallError, JournalError) as error:
                        status, problem = "failed", str(error)
        with contextlib.suppress(BrokenPipeError):
            self.display.end(run.id, status, result, problem)
        return status

    async def _follow(self, events: FeedReader) -> None:
        """Printing is done in a thread, so a slow terminal or pipe holds up nothing else."""
        thread = anyio.CapacityLimiter(1)
        try:
            while batch := await events.batch():
                await anyio.to_thread.run_sync(self.display.show, batch, limiter=thread)
        except BrokenPipeError:  # As after `| head`: no one wants the rest.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            self.stop.cancel()
        except JournalError:
            self.stop.cancel()
        finally:
            self.display.close()


@contextlib.contextmanager
def _cancelled_by_signals(stop: CancelFlag) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: stop.cancel()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
