import autogen_core as autogen
from pydantic import BaseModel

from harness import BURST, Tally, serve, timed


class Tick(BaseModel):
    number: int
    name: str
    value: float


class Add(Tick):
    pass


class Listener(autogen.RoutedAgent):
    def __init__(self, tally):
        super().__init__("Hears ticks, and adds.")
        self.tally = tally

    @autogen.event
    async def tick(self, message: Tick, ctx: autogen.MessageContext) -> None:
        await self.tally.hear(message)

    @autogen.rpc
    async def add(self, message: Add, ctx: autogen.MessageContext) -> int:
        return message.number + 1


async def measure(subscribers, step, operations):
    runtime, tally = autogen.SingleThreadedAgentRuntime(), Tally(subscribers)
    for name in (f"listener{n}" for n in range(subscribers)):
        await Listener.register(runtime, name, lambda: Listener(tally))
        await runtime.add_subscription(autogen.TypeSubscription("ticks", name))
    runtime.start()
    cost = await timed(lambda: step(runtime, tally), operations=operations)
    await runtime.stop_when_idle()
    return cost


async def events(subscribers):
    async def burst(runtime, tally):
        tally.expect()
        for number in range(BURST):
            await runtime.publish_message(Tick(number=number, name="tick", value=1.5), topic)
        await tally.done.wait()

    topic = autogen.TopicId("ticks", "bench")
    return await measure(subscribers, burst, BURST)


async def calls():
    async def call(runtime, tally):
        assert await runtime.send_message(Add(number=1, name="add", value=1.5), adder) == 2

    adder = autogen.AgentId("listener0", "bench")
    return await measure(1, call, 1)


serve(events, calls)
