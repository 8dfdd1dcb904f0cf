"""Integrations: servers in a catalogue, which a person connects in mid-conversation."""

import collections
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import anyio
import anyio.abc
import anyio.to_thread
import attrs
from pydantic import Field, TypeAdapter

from cellbus.bus import Message
from cellbus.kernel import CallFailed, Context, Denied, Plugin, describe
from cellbus.plugins.contracts import CallTool, ConfirmCall, ReadPromptSection, tool

from .._disk import open_store
from ._connection import Connection, Disconnected, RemoteTool, Server, add_tools, connect

_START_S = 60
# The format's version is the number of these that were applied. Only ever append one.
_MIGRATIONS = (("CREATE TABLE connected (toolkit TEXT PRIMARY KEY, tools TEXT NOT NULL)",),)


class Toolkit(Server):
    description: str = ""
    identity: str | None = None
    """Who the user is there."""


class ToolkitSettings(Message):
    folder: Path
    catalogue: dict[Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,30}$")], Toolkit]


def toolkits(folder: str | os.PathLike[str], catalogue: Mapping[str, Mapping[str, Any]]) -> Plugin:
    """Make the plugin with `list_connections` and `connect_toolkit`.

    It remembers in this folder which are connected, and starts a server when it is first called.
    """
    plugin = _bare_plugin()
    plugin.lifespan(_lifespan)
    return plugin.configure(folder=folder, catalogue=catalogue)


def _bare_plugin() -> Plugin:
    plugin = Plugin("toolkits", settings=ToolkitSettings)
    tool(plugin, effect="read", lazy=True)(list_connections)
    tool(plugin, effect="external", lazy=True)(connect_toolkit)
    plugin.guard(CallTool, target="connect_toolkit")(ask_the_person)
    plugin.handle(ReadPromptSection, target="identities", effect="read")(describe_identities)
    plugin.handle(ReadPromptSection, target="integrations", effect="read")(describe_integrations)
    return plugin


def save_tools(folder: Path, name: str, tools: list[RemoteTool]) -> None:
    with open_store(folder / "toolkits.db", _MIGRATIONS, write=True) as db:
        text = TypeAdapter(list[RemoteTool]).dump_json(tools).decode()
        db.execute("INSERT OR REPLACE INTO connected VALUES (?, ?)", (name, text))


def _saved_tools(settings: ToolkitSettings) -> dict[str, list[RemoteTool]]:
    with open_store(settings.folder / "toolkits.db", _MIGRATIONS, write=False) as db:
        rows = db.execute("SELECT toolkit, tools FROM connected ORDER BY toolkit").fetchall()
    read = TypeAdapter(list[RemoteTool]).validate_json
    return {name: read(tools) for name, tools in rows if name in settings.catalogue}


@attrs.define
class _Servers:
    ctx: Context
    tasks: anyio.abc.TaskGroup
    connected: dict[str, list[RemoteTool]]
    _running: dict[str, tuple[Connection, anyio.CancelScope]] = attrs.Factory(dict)
    _starting: dict[str, anyio.Lock] = attrs.Factory(lambda: collections.defaultdict(anyio.Lock))

    def offer(self) -> None:
        plugin = _bare_plugin()
        for name, tools in self.connected.items():
            call = functools.partial(self._call, name)
            add_tools(plugin, name, self.ctx.settings.catalogue[name], tools, call, toolkit=name)
        self.ctx.adopt(plugin)

    async def start(self, name: str) -> tuple[Connection, anyio.CancelScope]:
        async with self._starting[name]:
            if name not in self._running:
                try:
                    with anyio.fail_after(_START_S):
                        await self.tasks.start(self._hold, name)
                except Exception as error:
                    raise CallFailed(f"{name} can't be reached. {describe(error)}") from None
            return self._running[name]

    async def _hold(self, name: str, task_status: Any) -> None:
        with anyio.CancelScope() as scope:
            async with connect(self.ctx.settings.catalogue[name]) as connection:
                await self._refresh(name, connection)
                self._running[name] = connection, scope
                task_status.started()
                async for _ in connection.changes:
                    with contextlib.suppress(Exception):  # It keeps its old tools.
                        await self._refresh(name, connection)

    async def _refresh(self, name: str, connection: Connection) -> None:
        if (tools := await connection.list_tools()) != self.connected.get(name):
            await anyio.to_thread.run_sync(save_tools, self.ctx.settings.folder, name, tools)
            self.connected[name] = tools
            self.offer()

    async def _call(self, name: str, tool: str, arguments: dict[str, Any], ctx: Context) -> Any:
        connection, scope = await self.start(name)
        try:
            return await connection.call(tool, arguments, ctx)
        except Disconnected as error:
            if "closed" in str(error).lower() and not scope.cancel_called:
                del self._running[name]  # The next call starts it anew.
                scope.cancel()
            raise


async def _lifespan(ctx: Context) -> AsyncIterator[_Servers]:
    async with anyio.create_task_group() as tasks:
        servers = _Servers(ctx, tasks, await anyio.to_thread.run_sync(_saved_tools, ctx.settings))
        servers.offer()
        yield servers
        tasks.cancel_scope.cancel()


async def list_connections(ctx: Context) -> list[dict[str, Any]]:
    """List every service that can be connected, and whether it is. No other is supported."""
    return [
        {"toolkit": name, "description": each.description, "connected": name in ctx.state.connected}
        for name, each in ctx.settings.catalogue.items()
    ]


async def ask_the_person(request: CallTool, ctx: Context) -> None:
    catalogue, name = ctx.settings.catalogue, request.arguments["toolkit"]
    if name not in catalogue:
        raise Denied(f"{name!r} is not supported. The catalogue has: {', '.join(catalogue)}.")
    if name not in ctx.state.connected:
        shown = {"toolkit": name, "description": catalogue[name].description}
        await ctx.call(ConfirmCall(name=request.name, arguments=shown))


async def connect_toolkit(toolkit: str, ctx: Context) -> dict[str, Any]:
    """Ask the user whether to connect a service, and connect it. It takes no credentials."""
    await ctx.state.start(toolkit)
    return {"connected": toolkit, "can": [each.name for each in ctx.state.connected[toolkit]]}


async def describe_identities(request: ReadPromptSection, ctx: Context) -> str:
    identities = ((name, ctx.settings.catalogue[name].identity) for name in ctx.state.connected)
    rows = [f"- {name}: {identity}" for name, identity in identities if identity]
    return "\n".join(["## Connected identities", *rows]) if rows else ""


async def describe_integrations(request: ReadPromptSection, ctx: Context) -> str:
    rows = [f"- {name}: {ctx.settings.catalogue[name].description}" for name in ctx.state.connected]
    return "\n".join(["## Connected integrations", *rows]) if rows else ""
