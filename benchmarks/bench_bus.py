"""Events and calls, beside bare asyncio queues and other buses doing the same work."""

import asyncio
import functools

import anyio

import cellbus

from harness import BURST, Tally, compare, peer, timed


class Tick(cellbus.Event):
    number: int
    name: str
    value: float


class Add(cellbus.Request[int]):
    number: int
    name: str
    value: float


async def our_events(subscribers):
    tally, plugin = Tally(subscribers, anyio.Event), cellbus.Plugin("bench")
    for _ in range(subscribers):
        plugin.subscribe(Tick)(tally.hear)
    async with cellbus.open_kernel(plugin) as kernel:

        async def burst():
            tally.expect()
            for number in range(BURST):
                await kernel.publish(Tick(number=number, name="tick", value=1.5))
            await tally.done.wait()

        return await timed(burst, operations=BURST)


async def queue_events(subscribers):
    tally = Tally(subscribers, asyncio.Event)
    queues = [asyncio.Queue(1024) for _ in range(subscribers)]

    async def consume(queue):
        while True:
            await tally.hear(await queue.get())

    async def burst():
        tally.expect()
        for number in range(BURST):
            event = Tick(number=number, name="tick", value=1.5)
            for queue in queues:
                queue.put_nowait(event)
        await tally.done.wait()

    _consumers = [asyncio.create_task(consume(queue)) for queue in queues]
    return await timed(burst, operations=BURST)


async def add(request):
    return request.number + 1


async def our_calls():
    plugin = cellbus.Plugin("bench")
    plugin.handle(Add, effect="read")(add)
    async with cellbus.open_kernel(plugin) as kernel, kernel.open_run() as run:
        return await timed(lambda: run.call(Add(number=1, name="add", value=1.5)))


async def queue_calls():
    requests, replies = asyncio.Queue(), asyncio.Queue()

    async def serve():
        while True:
            replies.put_nowait(await add(await requests.get()))

    async def call():
        requests.put_nowait(Add(number=1, name="add", value=1.5))
        return await replies.get()

    _server = asyncio.create_task(serve())
    return await timed(call)


def on_asyncio(floor, *arguments):
    """The floor gets an asyncio loop of its own, whichever back end cellbus is on."""
    return lambda: anyio.to_thread.run_sync(lambda: asyncio.run(floor(*arguments)))


async def main(backend):
    with peer("pyee") as pyee, peer("autogen") as autogen, peer("bubus") as bubus:
        for n in (1, 10):
            ours = f"Event, {n} subscribed, {backend}", functools.partial(our_events, n)
            await compare(
                *ours, "asyncio.Queue", on_asyncio(queue_events, n), at_most=1 / 0.7, goal=1
            )
            for name, theirs in {"pyee": pyee, "autogen-core": autogen, "bubus": bubus}.items():
                await compare(*ours, name, theirs("events", n), at_most=1, passes=3)
        ours = f"Call and reply, {backend}", our_calls
        await compare(*ours, "two queues", on_asyncio(queue_calls), at_most=5, goal=2)
        await compare(*ours, "autogen-core", autogen("calls"), passes=3)
