"""A plugin that the tests run both in the host and isolated."""

import os
import socket

import anyio
import pydantic

import cellbus


class Tick(cellbus.Event):
    number: int = 0


class Settings(pydantic.BaseModel):
    factor: int = 1


plugin = cellbus.Plugin("guest", settings=Settings)


@plugin.lifespan
async def lifespan():
    yield {"cancelled": anyio.Event()}


@plugin.subscribe(Tick)
async def double(event, ctx):
    if event.number > 0:
        await ctx.publish(Tick(number=-event.number))


@plugin.handle(cellbus.AskUser)
async def answer(request):
    return request.question.upper()


@cellbus.tool(plugin, effect="read")
def scale(x: int, ctx: cellbus.Context) -> list:
    return [x * ctx.settings.factor, dict(ctx.tags)]


@cellbus.tool(plugin, effect="read")
async def relay(name: str, ctx: cellbus.Context):
    ctx.charge(tokens=2)
    return await ctx.call(cellbus.CallTool(name=name))


@cellbus.tool(plugin, effect="read")
async def linger(ctx: cellbus.Context):
    try:
        await ctx.publish(Tick())
        await anyio.sleep_forever()
    finally:
        ctx.state["cancelled"].set()


@cellbus.tool(plugin, effect="read")
async def await_cancel(ctx: cellbus.Context):
    await ctx.state["cancelled"].wait()


@cellbus.tool(plugin, effect="read")
def reach(path: str) -> list:
    def works(attempt):
        try:
            attempt().close()
        except OSError:
            return False
        return True

    return [works(lambda: open(path)), works(socket.socket), "DUMMY" in os.environ]


@cellbus.tool(plugin, effect="read")
def crash():
    os._exit(1)
