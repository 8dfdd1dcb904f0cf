"""Events and calls, beside bare asyncio queues doing the same work."""

import asyncio

import anyio

import cellbus

from harness import compare, timed

BURST = 50


class Tick(cellbus.Event):
    number: int
    name: str
    value: float


class Add(cellbus.Request[int]):
    number: int
    name: str
    value: float


class Tally:
    """Lets a publisher wait until every subscriber has heard its whole burst."""

    def __init__(self, subscribers, make_event):
        self.each_burst, self.make_event = BURST * subscribers, make_event

    def expect(self):
        self.left, self.done = self.each_burst, self.make_event()

    async def hear(self, event):
        self.left -= 1
        if not self.left:
            self.done.set()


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
    for n in (1, 10):
        work, floor = f"Event, {n} subscribed, {backend}", on_asyncio(queue_events, n)
        await compare(work, lambda n=n: our_events(n), "asyncio.Queue", floor, at_most=1 / 0.7)
    floor = on_asyncio(queue_calls)
    await compare(f"Call and reply, {backend}", our_calls, "two queues", floor, at_most=5)
