"""An MCP server's tools as ordinary tools. It needs the extra `mcp`."""

import contextlib
import functools
import logging
import os
import re
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Any, Self

import anyio
import anyio.to_thread
from pydantic import Field, model_validator

from cellbus.bus import Event, Message, encode
from cellbus.kernel import CallFailed, Context, Plugin, PluginError, describe
from cellbus.plugins.contracts import CallTool

__all__ = ["ToolProgressed", "mcp"]

_MAX_PAGES = 1000
_MAX_RESULT_BYTES = 64 << 20


class ToolProgressed(Event):
    """A server said how far a call has come."""

    progress: float
    total: float | None = None
    message: str | None = None


class Server(Message):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict)
    cwd: Path | None = None
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    believe_read_only: bool = False

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either a command or a url")
        return self


def mcp(name: str, **settings: Any) -> Plugin:
    """Make the plugin for one server, whose tools are named NAME_TOOL. docs/mcp.md has its settings."""
    prefix = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    plugin = Plugin(f"mcp.{prefix}", settings=Server)

    @plugin.lifespan
    async def connect(ctx: Context) -> AsyncIterator[Any]:
        try:
            sdk = await anyio.to_thread.run_sync(__import__, "mcp")
        except ImportError:
            raise PluginError(
                "It needs the extra `mcp`. In cellbus's folder: pip install '.[mcp]'"
            ) from None
        changes, changed = anyio.create_memory_object_stream[None](1)

        async def hear(message: Any) -> None:
            if getattr(message, "method", "") == "notifications/tools/list_changed":
                with contextlib.suppress(anyio.WouldBlock):
                    changes.send_nowait(None)

        with changes, changed, tempfile.TemporaryFile("w+", errors="replace") as log:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    client = sdk.Client(
                        await _transport(ctx.settings, log, stack), message_handler=hear
                    )
                    await stack.enter_async_context(client)
                except Exception as error:
                    log.seek(0)
                    said = log.read(1 << 20).strip().rpartition("\n")[2][:300]
                    raise PluginError(
                        f"{describe(error)}. {said and f'It said: {said!r}'}"
                    ) from None
                async with anyio.create_task_group() as tasks:
                    await tasks.start(_listen, client, changes)
                    await _offer(client, prefix, ctx)
                    tasks.start_soon(_follow, client, prefix, ctx, changed)
                    yield client
                    tasks.cancel_scope.cancel()

    return plugin.configure(**settings)


def _expand(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        if (given := os.environ.get(found[1], found[2])) is None:
            raise PluginError(f"The variable {found[1]} is not set")
        return given

    return re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", value, text)


async def _transport(server: Server, log: IO[str], stack: contextlib.AsyncExitStack) -> Any:
    import httpx2
    from mcp.client.stdio import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    if server.command is not None:
        env = {name: _expand(text) for name, text in server.env.items()}
        command, *args = map(_expand, (server.command, *server.args))
        parameters = StdioServerParameters(command=command, args=args, env=env, cwd=server.cwd)
        return stdio_client(parameters, log)  # type: ignore[arg-type]
    headers = {name: _expand(text).strip() for name, text in server.headers.items()}
    make = functools.partial(
        httpx2.AsyncClient, headers=headers, timeout=httpx2.Timeout(30, read=None)
    )
    http = await stack.enter_async_context(await anyio.to_thread.run_sync(make))
    return streamable_http_client(
        _expand(server.url or ""), http_client=http, max_sse_event_size=_MAX_RESULT_BYTES
    )


async def _listen(client: Any, changes: Any, task_status: Any) -> None:
    """A newer server tells of changes only when asked. An older one refuses this, and tells anyway."""
    listening = False
    with contextlib.suppress(Exception):
        async with client.listen(tools_list_changed=True) as news:
            listening = True
            task_status.started()
            async for _ in news:
                with contextlib.suppress(anyio.WouldBlock):
                    changes.send_nowait(None)
    if not listening:
        task_status.started()


async def _follow(client: Any, prefix: str, ctx: Context, changed: Any) -> None:
    async for _ in changed:
        try:
            await _offer(client, prefix, ctx)
        except Exception as error:
            logging.getLogger("cellbus").warning(
                "%s keeps its old tools: %a", prefix, describe(error)
            )


async def _offer(client: Any, prefix: str, ctx: Context) -> None:
    offered, cursor = Plugin(f"mcp.{prefix}"), None
    tools: dict[str, Any] = {}
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor, cache_mode="bypass")
        for tool in page.tools:
            name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{prefix}_{tool.name}")[:64]
            if tools.setdefault(name, tool) is not tool:
                message = "%a and %a are both %s. The first wins."
                logging.getLogger("cellbus").warning(message, tools[name].name, tool.name, name)
        if not (cursor := page.next_cursor):
            break
    for name, tool in tools.items():
        reads = (
            ctx.settings.believe_read_only and tool.annotations and tool.annotations.read_only_hint
        )
        about = {"description": tool.description or "", "parameters": tool.input_schema}
        offered.handle(CallTool, target=name, effect="read" if reads else "external", about=about)(
            _caller(tool.name)
        )
    ctx.adopt(offered)


def _caller(name: str) -> Any:
    async def call_tool(request: CallTool, ctx: Context) -> Any:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            await ctx.publish(ToolProgressed(progress=progress, total=total, message=message))

        result = await ctx.state.call_tool(
            name, encode(request.arguments), progress_callback=report
        )
        parts = [
            each.text if each.type == "text" else each.model_dump(mode="json", exclude_none=True)
            for each in result.content
        ]
        content = "\n".join(parts) if all(isinstance(each, str) for each in parts) else parts
        if result.is_error:
            raise CallFailed(str(content), partial=result.structured_content)
        return content if result.structured_content is None else result.structured_content

    return call_tool
