"""The other cell runners, behind one interface: `await run(code)` gives the last value."""

import contextlib
import os
import subprocess
import tempfile


@contextlib.asynccontextmanager
async def ipykernel():
    from jupyter_client import AsyncKernelManager

    async def run(code):
        reply = await client.execute_interactive(
            code, store_history=False, output_hook=lambda _: None
        )
        return reply["content"]["status"]

    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(ip="127.0.0.1", connection_file=f"{folder}/kernel.json")
        await manager.start_kernel(
            env=os.environ | {"IPYTHONDIR": folder}, stderr=subprocess.DEVNULL
        )
        client = manager.client()
        client.start_channels()
        try:
            await client.wait_for_ready(60)
            yield manager, run
        finally:
            client.stop_channels()
            await manager.shutdown_kernel(now=True)


@contextlib.asynccontextmanager
async def monty():
    """Gives a function that opens a session."""
    from pydantic_monty import AsyncMonty

    async def echo(x):
        return x

    @contextlib.asynccontextmanager
    async def session():
        async with pool.checkout(limits={"max_suspensions": 10**9}) as checked_out:
            yield lambda code: checked_out.feed_run(code, external_lookup={"echo": echo})

    async with AsyncMonty() as pool:
        yield session
