"""Talking to one MCP server."""

import contextlib
import functools
import logging
import os
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import IO, Any, Self

import anyio
import anyio.to_thread
import attrs
from pydantic import Field, model_validator

from cellbus.bus import Event, Message, encode
from cellbus.kernel import CallFailed, Context, Effect, Plugin, PluginError, describe
from cellbus.plugins.contracts import CallTool

_MAX_PAGES = 1000
_MAX_RESULT_BYTES = 64 << 20
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile("key|token|secret|pass|auth|credential", re.I)
_MIN_SECRET_CHARS = 6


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


class RemoteTool(Message):
    name: str
    description: str
    parameters: dict[str, Any]
    says_read_only: bool


@attrs.frozen
class Connection:
    server: Server
    client: Any
    changes: AsyncIterator[None]
    """Yields whenever the server's list of tools has changed."""

    async def list_tools(self) -> list[RemoteTool]:
        tools, cursor = [], None
        for _ in range(_MAX_PAGES):
            page = await self.client.list_tools(cursor=cursor, cache_mode="bypass")
            tools += [
                RemoteTool(
                    name=each.name,
                    description=_scrubbed(each.description or "", self.server),
                    parameters=each.input_schema,
                    says_read_only=bool(each.annotations and each.annotations.read_only_hint),
                )
                for each in page.tools
            ]
            if not (cursor := page.next_cursor):
                break
        return tools

    async def call(self, name: str, arguments: dict[str, Any], ctx: Context) -> Any:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            message = _scrubbed(message, self.server)
            await ctx.publish(ToolProgressed(progress=progress, total=total, message=message))

        try:
            result = await self.client.call_tool(name, encode(arguments), progress_callback=report)
        except Exception as error:
            raise Disconnected(_scrubbed(describe(error), self.server)) from None
        parts = [
            each.text if each.type == "text" else each.model_dump(mode="json", exclude_none=True)
            for each in result.content
        ]
        text = "\n".join(parts) if all(isinstance(each, str) for each in parts) else parts
        content, data = _scrubbed([text, result.structured_content], self.server)
        if result.is_error:
            raise CallFailed(str(content), partial=data)
        return content if data is None else data


class Disconnected(CallFailed):
    """The call got no result from the server's tool."""


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[:64]


def add_tools(
    plugin: Plugin,
    prefix: str,
    server: Server,
    tools: list[RemoteTool],
    call: Callable[[str, dict[str, Any], Context], Awaitable[Any]],
    /,
    **about: str,
) -> None:
    def handler(remote_name: str) -> Any:
        async def call_tool(request: CallTool, ctx: Context) -> Any:
            return await call(remote_name, request.arguments, ctx)

        return call_tool

    for tool in tools:
        name = safe_name(f"{prefix}_{tool.name}")
        effect: Effect = "read" if server.believe_read_only and tool.says_read_only else "external"
        spec = {"description": tool.description, "parameters": tool.parameters, **about}
        try:
            plugin.handle(CallTool, target=name, effect=effect, about=spec)(handler(tool.name))
        except PluginError:
            message = "%a would be a second tool named %s. The first wins."
            logging.getLogger("cellbus").warning(message, tool.name, name)


@contextlib.asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Connection]:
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
                client = sdk.Client(await _transport(server, log, stack), message_handler=hear)
                await stack.enter_async_context(client)
            except Exception as error:
                log.seek(0)
                said = _scrubbed(log.read(1 << 20), server).strip().rpartition("\n")[2][:300]
                why = _scrubbed(describe(error), server)
                raise PluginError(f"{why}. {said and f'It said: {said!r}'}") from None
            async with anyio.create_task_group() as tasks:
                await tasks.start(_listen, client, changes)
                yield Connection(server, client, changed)
                tasks.cancel_scope.cancel()


def _expand(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        if (given := os.environ.get(found[1], found[2])) is None:
            raise PluginError(f"The variable {found[1]} is not set")
        return given

    return _VARIABLE.sub(value, text)


def _scrubbed(value: Any, server: Server) -> Any:
    """Servers quote their credentials, in errors above all. None may reach a model or the journal."""
    texts = [server.url or "", *server.args, *server.env.values()]
    names = [name for name, _ in _VARIABLE.findall(" ".join(texts)) if _SECRET_NAME.search(name)]
    names += [name for name, _ in _VARIABLE.findall(" ".join(server.headers.values()))]
    secrets = {os.environ.get(name, "").strip() for name in names}
    pattern = "|".join(re.escape(each) for each in secrets if len(each) >= _MIN_SECRET_CHARS)

    def scrub(item: Any) -> Any:
        if isinstance(item, dict):
            return {scrub(key): scrub(each) for key, each in item.items()}
        if isinstance(item, list):
            return [scrub(each) for each in item]
        return re.sub(pattern, "[secret]", item) if isinstance(item, str) else item

    return scrub(value) if pattern else value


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
