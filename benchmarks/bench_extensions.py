"""An isolated plugin beside an MCP server, and many skills beside few."""

import sys
import tempfile
from pathlib import Path

import cellbus
from cellbus.plugins.skills._reading import find_skills

from harness import compare, now, timed

PLUGIN = """
import cellbus
plugin = cellbus.Plugin("adder")
@cellbus.tool(plugin, effect="read")
async def add(a: int, b: int) -> dict[str, int]:
    return {"sum": a + b}
"""


async def calls(folder, backend):
    from mcp import Client
    from mcp.client.stdio import StdioServerParameters

    (folder / "adder.py").write_text(PLUGIN)
    script = Path(__file__).parent.parent / "tests/data/mcp_server.py"
    entry, arguments = {"path": folder / "adder.py", "isolated": True}, {"a": 1, "b": 2}
    async with (
        cellbus.open_host(plugins={"adder": entry}, journal=False, workspace=folder) as kernel,
        kernel.open_run() as run,
        Client(StdioServerParameters(command=sys.executable, args=[str(script)])) as client,
    ):
        await compare(
            f"Call to an isolated plugin, {backend}",
            lambda: timed(lambda: run.call(cellbus.CallTool(name="add", arguments=arguments))),
            "MCP over stdio",
            lambda: timed(lambda: client.call_tool("add", arguments)),
            at_most=1 / 3,
        )


async def listing(folder):
    async def measure(count):
        began = now()
        assert len(find_skills([folder / str(count)])) == count
        return now() - began

    for count in (100, 1000):
        for n in range(count):
            (skill := folder / str(count) / f"skill-{n}").mkdir(parents=True)
            (skill / "SKILL.md").write_text(
                f"---\nname: skill-{n}\ndescription: Does {n}.\n---\nDo it."
            )
    await compare(
        "Listing 1,000 skills", lambda: measure(1000), "100", lambda: measure(100), at_most=10
    )


async def main(backend):
    with tempfile.TemporaryDirectory() as folder:
        await calls(Path(folder), backend)
        if backend == "asyncio":
            await listing(Path(folder))
