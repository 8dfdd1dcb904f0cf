"""Starting, stopping, restoring and keeping sessions, beside ipykernel and Monty."""

import asyncio
import contextlib
import statistics
from pathlib import Path

import anyio

import cellbus
from cellbus.plugins.cells import cells

import peers
from bench_cells import CALLS, calling, plugin
from harness import compare, now, report, timed

GRACE_S = 0.1


@contextlib.asynccontextmanager
async def open_run(**settings):
    async with cellbus.open_kernel(plugin, cells(**settings)) as kernel, kernel.open_run() as run:
        yield run


async def cell(run, code, **fields):
    result = await run.call(cellbus.RunCell(code=code, **fields))
    assert result.status == "ok", result
    return result.value


async def typical(measure, times, pause_s=0.03):
    took = []
    for _ in range(times):
        await anyio.sleep(pause_s)
        took.append(await measure())
    return statistics.median(took)


async def new_sessions():
    async def ours():
        began = now()
        async with kernel.open_run() as run:
            await cell(run, "1 + 1")
            return now() - began

    async def with_monty():
        began = now()
        async with monty() as run:
            await run("1 + 1")
            return now() - began

    async def with_ipykernel():
        began = now()
        async with peers.ipykernel() as (_, run):
            await run("1 + 1")
            return now() - began

    async def burst():
        began = now()
        async with kernel.open_run() as run:
            for n in range(20):
                await cell(run, "1 + 1", session=str(n))
            return (now() - began) / 20

    async with cellbus.open_kernel(cells()) as kernel, peers.monty() as monty:
        spaced = lambda: typical(ours, 7)  # noqa: E731
        await compare("New session", spaced, "ipykernel", with_ipykernel, at_most=1 / 50, passes=5)
        await compare("New session", spaced, "Monty", lambda: typical(with_monty, 7), passes=5)
        await compare(
            "New session, 20 in a row", burst, "ipykernel", with_ipykernel, at_most=1 / 50, passes=5
        )


async def beside_monty():
    async with open_run(checkpoint=False) as run, peers.monty() as session, session() as monty:
        await compare(
            "Trivial cell, checkpoints off",
            lambda: timed(lambda: cell(run, "1 + 1")),
            "Monty",
            lambda: timed(lambda: monty("1 + 1")),
            at_most=1,
        )
        await compare(
            "Tool call from a cell",
            lambda: timed(lambda: cell(run, calling("tools.echo")), operations=CALLS),
            "Monty",
            lambda: timed(lambda: monty(calling("await echo")), operations=CALLS),
            at_most=1,
        )


async def checkpoints():
    async def once(run):
        began = now()
        await cell(run, "1 + 1")
        return now() - began

    for megabytes in (10, 200, 1000):
        async with open_run() as on, open_run(checkpoint=False) as off:
            for run in (on, off):
                await cell(
                    run, f"heap = [b'x' * 1000 + bytes([n % 9]) for n in range({megabytes}_000)]"
                )
            for pace, pause_s in (("back to back", 0), ("spaced", 0.15)):
                await compare(
                    f"Cell with a checkpoint, {megabytes} MB, {pace}",
                    lambda on=on, pause_s=pause_s: typical(lambda: once(on), 3, pause_s),
                    "without",
                    lambda off=off, pause_s=pause_s: typical(lambda: once(off), 3, pause_s),
                    passes=5,
                )


async def stop(run, code):
    handle = run.start(cellbus.RunCell(code=code))
    await anyio.sleep(0.1)
    began = now()
    handle.cancel()
    try:
        await handle.result()
    except cellbus.CallCancelled as stopped:
        return now() - began, stopped.partial.state


async def stopping():
    async def ours():
        took, state = await stop(run, "while True: pass")
        assert state == "kept"
        return took

    async def theirs():
        task = asyncio.create_task(other("while True: pass"))
        await anyio.sleep(0.1)
        began = now()
        await manager.interrupt_kernel()
        assert await task == "error"
        return now() - began

    async with open_run(grace_s=GRACE_S) as run, peers.ipykernel() as (manager, other):
        await compare("Stop a busy loop", ours, "ipykernel", theirs, at_most=1 / 8, passes=15)
        await cell(run, "heap = [b'x' * 1000 + bytes([n % 9]) for n in range(200_000)]")
        kills = [await stop(run, "sum(range(10**12))") for _ in range(9)]
        assert {state for _, state in kills} == {"restored"} and await cell(run, "len(heap)")
        pairs = [(took - GRACE_S, 0.030) for took, _ in kills]
        report("Kill and restore at 200 MB, after the grace", "the target", pairs, at_most=1)


def proportional_mb(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def family(pid):
    listings = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in listings for child in each.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


async def memory():
    async with open_run() as run, peers.ipykernel() as (manager, other):
        await other("x = 1")
        supervisors = []
        for count in (1, 200):
            for n in range(len(supervisors), count):
                supervisors.append(
                    await cell(run, f"import os; x = {n}; os.getppid()", session=str(n))
                )
            assert [await cell(run, "x", session=str(n)) for n in range(count)] == [*range(count)]
            await anyio.sleep(0.5)
            theirs = proportional_mb(manager.provisioner.pid)
            pairs = [(sum(map(proportional_mb, family(pid))), theirs) for pid in supervisors]
            report(f"Idle session, one of {count}", "ipykernel", pairs, at_most=1 / 4, unit="MB")


async def main(backend):
    if backend == "asyncio":  # The peers don't run on trio.
        for benchmark in (new_sessions, beside_monty, checkpoints, stopping, memory):
            await benchmark()
