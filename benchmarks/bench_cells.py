"""Cells, beside Monty, and a bare worker process that is driven from the same event loop."""

import contextlib
import functools
import json
import socket
import subprocess
import sys
from pathlib import Path

import anyio

import cellbus
from cellbus.plugins.cells import cells

from harness import CALLS, calling, compare, peer, timed

plugin = cellbus.Plugin("bench")


@cellbus.tool(plugin, effect="read")
async def echo(x: int) -> int:
    return x


@contextlib.contextmanager
def bare_worker():
    ours, theirs = socket.socketpair()
    command = [sys.executable, Path(__file__).with_name("bare_worker.py"), str(theirs.fileno())]

    async def run(code):
        message = {"code": code}
        while True:
            ours.send(json.dumps(message).encode() + b"\n")
            await anyio.wait_readable(ours)
            if "call" not in (heard := json.loads(ours.recv(65536))):
                return heard["value"]
            message = {"reply": heard["call"]}

    with subprocess.Popen(command, pass_fds=[theirs.fileno()]) as process, ours, theirs:
        yield run, process


@contextlib.asynccontextmanager
async def open_run(**settings):
    async with cellbus.open_kernel(plugin, cells(**settings)) as kernel, kernel.open_run() as run:
        yield run


async def cell(run, code, **fields):
    result = await run.call(cellbus.RunCell(code=code, **fields))
    assert result.status == "ok", result
    return result.value


async def main(backend):
    def repeated(run, code, operations=1):
        return lambda: timed(lambda: run(code), operations=operations)

    async with open_run(checkpoint=False) as off_run, open_run() as on_run:
        off, on = (functools.partial(cell, run) for run in (off_run, on_run))
        with bare_worker() as (bare, _), peer("monty") as monty:
            ours = f"Trivial cell, checkpoints off, {backend}", repeated(off, "1 + 1")
            await compare(*ours, "Monty", monty("trivial"), at_most=1)
            await compare(*ours, "bare worker", repeated(bare, "r = 1 + 1"), at_most=2)
            ours = f"Trivial cell, checkpoints on, {backend}", repeated(on, "1 + 1")
            await compare(*ours, "Monty", monty("trivial"), goal=1, passes=5)
            ours = f"Tool call from a cell, {backend}", repeated(off, calling("tools.echo"), CALLS)
            await compare(*ours, "Monty", monty("tool_call"), at_most=1)
            floor = repeated(bare, calling("echo"), CALLS)
            await compare(*ours, "bare worker", floor, at_most=2, goal=1.2)
