"""MCP servers' tools as ordinary tools. It needs the extra `mcp`."""

import logging
from collections.abc import AsyncIterator
from typing import Any

import anyio

from cellbus.kernel import Context, Plugin, describe

from ._connection import Connection, Server, ToolProgressed, add_tools, connect, safe_name
from ._toolkits import toolkits

__all__ = ["ToolProgressed", "mcp", "toolkits"]


def mcp(name: str, **settings: Any) -> Plugin:
    """Make the plugin for one server, whose tools are named NAME_TOOL. docs/mcp.md has its settings."""
    prefix = safe_name(name)
    plugin = Plugin(f"mcp.{prefix}", settings=Server)

    async def offer(connection: Connection, ctx: Context) -> None:
        offered, tools = Plugin(plugin.name), await connection.list_tools()
        add_tools(offered, prefix, ctx.settings, tools, connection.call, server=prefix)
        ctx.adopt(offered)

    async def follow(connection: Connection, ctx: Context) -> None:
        async for _ in connection.changes:
            try:
                await offer(connection, ctx)
            except Exception as error:
                message = "%s keeps its old tools: %a"
                logging.getLogger("cellbus").warning(message, prefix, describe(error))

    @plugin.lifespan
    async def live(ctx: Context) -> AsyncIterator[None]:
        async with connect(ctx.settings) as connection, anyio.create_task_group() as tasks:
            await offer(connection, ctx)
            tasks.start_soon(follow, connection, ctx)
            yield
            tasks.cancel_scope.cancel()

    return plugin.configure(**settings)
