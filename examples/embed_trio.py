"""Watch a cell from trio, stop it with a flag, and carry on with its variables."""

import shop
import trio

import cellbus
from cellbus.plugins.cells import cells


async def main() -> None:
    stop, watcher = cellbus.CancelFlag(), cellbus.Plugin("watcher")

    @watcher.subscribe(cellbus.CellPrinted)
    async def seen_enough(event: cellbus.CellPrinted) -> None:
        print("cell says:", event.text, end="")
        stop.cancel()

    async with (
        cellbus.open_kernel(shop.plugin, watcher, cells()) as kernel,
        kernel.open_run() as run,
    ):
        try:
            await run.call(cellbus.RunCell(code=shop.RUNAWAY), cancel=stop)
        except cellbus.CallCancelled as stopped:
            print("stopped; variables", stopped.partial.state)
        print((await run.call(cellbus.RunCell(code="total * 2"))).value)


trio.run(main)
