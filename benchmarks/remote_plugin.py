"""What the workers of bench_remote.py serve."""

import anyio

import cellbus

plugin = cellbus.Plugin("bench")


@cellbus.tool(plugin, effect="read")
async def echo(x: int) -> int:
    return x


@cellbus.tool(plugin, effect="write")
async def put(x: int) -> int:
    return x


@cellbus.tool(plugin, effect="read")
async def wait(x: int) -> int:
    await anyio.sleep(0.1)
    return x
