"""An MCP server for the tests: python mcp_server.py [PORT]"""

import os
import sys

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations


class Paged(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        page = await super()._handle_list_tools(ctx, params)
        start = int((params and params.cursor) or 0)
        more = str(start + 2) if start + 2 < len(page.tools) else None
        return page.model_copy(update={"tools": page.tools[start : start + 2], "next_cursor": more})


server, cancelled = Paged("test", log_level="ERROR"), anyio.Event()


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def add(a: int, b: int) -> dict[str, int]:
    """Add two numbers."""
    return {"sum": a + b}


@server.tool()
async def refuse() -> str:
    raise ToolError("Out of stock")


@server.tool()
async def hang(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "Started")
    try:
        await anyio.sleep(60)
    finally:
        cancelled.set()


@server.tool()
async def await_cancel() -> str:
    await cancelled.wait()
    return os.environ.get("GREETING", "")


@server.tool()
async def whoami() -> str:
    return f"Signed in with {os.environ.get('TOKEN')}"


@server.tool()
async def grow(ctx: Context) -> None:
    server.add_tool(lambda: "new", name="late.comer")
    await ctx.notify_tools_changed()


@server.tool()
async def die() -> None:
    os._exit(1)


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
