"""Cells, beside a bare worker process that is driven from the same event loop."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import anyio

import cellbus
from cellbus.plugins.cells import cells

from harness import compare, timed

CALLS = 500
plugin = cellbus.Plugin("bench")


@cellbus.tool(plugin, effect="read")
async def echo(x: int) -> int:
    return x


def calling(function):
    return f"for i in range({CALLS}):\n    {function}(x=i)"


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

    with subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours, theirs:
        yield run


async def main(backend):
    async with (
        cellbus.open_kernel(plugin, cells(checkpoint=False)) as kernel,
        kernel.open_run() as run,
    ):

        async def cell(code):
            result = await run.call(cellbus.RunCell(code=code))
            assert result.status == "ok", result

        with bare_worker() as bare:
            await compare(
                f"Trivial cell, {backend}",
                lambda: timed(lambda: cell("r = 1 + 1")),
                "bare worker",
                lambda: timed(lambda: bare("r = 1 + 1")),
                at_most=2,
            )
            await compare(
                f"Tool call from a cell, {backend}",
                lambda: timed(lambda: cell(calling("tools.echo")), operations=CALLS),
                "bare worker",
                lambda: timed(lambda: bare(calling("echo")), operations=CALLS),
                at_most=2,
            )
