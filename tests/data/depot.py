"""A plugin for remote workers. What it does is written to files in their folder."""

import os
from pathlib import Path

import anyio

import cellbus

plugin = cellbus.Plugin("depot")


class Shipped(cellbus.Event):
    order: int


class Weigh(cellbus.Request[float]):
    item: str


def note(name, line):
    with Path(name).open("a") as file:
        file.write(f"{line}\n")


async def wait_at(gate):
    while gate and not Path(gate).exists():
        await anyio.sleep(0.01)


@plugin.handle(Weigh, effect="read")
async def weigh(request, ctx):
    ctx.charge(grams=len(request.item))
    return len(request.item) / 2


@cellbus.tool(plugin, effect="read")
async def where(gate: str = "", seconds: float = 0) -> int:
    """Give the worker's process id."""
    if gate:
        note("readers", os.getpid())
    try:
        await wait_at(gate)
        await anyio.sleep(seconds)
    except anyio.get_cancelled_exc_class():
        note("cancelled", os.getpid())
        raise
    return os.getpid()


@cellbus.tool(plugin)
async def pay(order: int, gate: str = "", seconds: float = 0) -> int:
    note("payments", f"{order} {os.getpid()}")
    await wait_at(gate)
    await anyio.sleep(seconds)
    return order


@cellbus.tool(plugin, effect="read")
async def ship(order: int, ctx) -> list:
    await ctx.publish(Shipped(order=order))
    return [
        await ctx.call(cellbus.CallTool(name="echo", arguments={"value": b"\xff"})),
        dict(ctx.tags),
    ]


@cellbus.tool(plugin, effect="read")
def refuse() -> None:
    raise cellbus.Denied("Not today.")
