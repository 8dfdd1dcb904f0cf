"""Ten times the usual size, beside the usual size: the time, and the host's peak of allocations."""

import functools
import tempfile
import tracemalloc

import anyio

import cellbus
from cellbus.plugins.agents import Agent, agents
from cellbus.testing import ScriptedModel, use

from bench_bus import Tick
from bench_cells import cell, open_run, plugin
from harness import Tally, compare, now


async def subscribers(count):
    tally, listeners = Tally(count, anyio.Event), cellbus.Plugin("bench")
    for _ in range(count):
        listeners.subscribe(Tick)(tally.hear)
    async with cellbus.open_kernel(listeners) as kernel:
        for _ in range(10):
            tally.expect()
            for number in range(50):
                await kernel.publish(Tick(number=number, name="tick", value=1.5))
            await tally.done.wait()


async def sessions(count):
    async with open_run() as run:
        for n in range(count):
            await cell(run, "x = 1", session=str(n))


async def batch_items(count):
    async with open_run() as run:
        code = f"len(tool_call_batched([{{'tool': 'echo', 'arguments': {{'x': 1}}}}] * {count}))"
        assert await cell(run, code) == count


async def turns_of_history(count):
    def think(request):
        return (
            "word " * 200
            if not request.tools or request.messages[-1].role == "tool"
            else use("echo", x=1)
        )

    model, agent = ScriptedModel(think, repeat=True), Agent(id="bench", tools=["echo"])
    with tempfile.TemporaryDirectory() as folder:
        async with (
            cellbus.open_kernel(model, plugin, agents(agent), journal=f"{folder}/j.db") as kernel,
            kernel.open_run() as run,
        ):
            for n in range(count):
                reply = await run.call(cellbus.AskAgent(agent="bench", prompt=f"{n:04} " * 3000))
                assert reply.status == "completed", reply
                model.requests.clear()


async def journaled_calls(count):
    with tempfile.TemporaryDirectory() as folder:
        async with cellbus.open_kernel(plugin, journal=f"{folder}/j.db") as kernel:
            async with kernel.open_run() as run:
                for x in range(count):
                    await run.call(cellbus.CallTool(name="echo", arguments={"x": x}))
            async with run.events(after=0) as events:
                assert sum([1 async for _ in events]) == 2 * count + 2


async def seconds(job, size):
    began = now()
    await job(size)
    return now() - began


async def megabytes(job, size):
    tracemalloc.start()
    try:
        await job(size)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


async def main(backend):
    # Both sizes do the same kind of work: a history that outgrows max_history_chars, and more events
    # than a run keeps in memory.
    usual = {
        subscribers: 100,
        sessions: 20,
        batch_items: 1000,
        turns_of_history: 60,
        journaled_calls: 5000,
    }
    for job, size in usual.items() if backend == "asyncio" else ():
        for measure, unit, passes in ((seconds, "s", 3), (megabytes, "MB", 1)):
            await compare(
                f"{10 * size:,} {job.__name__.replace('_', ' ')}, {measure.__name__}",
                functools.partial(measure, job, 10 * size),
                f"{size:,}",
                functools.partial(measure, job, size),
                at_most=12,
                passes=passes,
                unit=unit,
            )
