from pydantic import BaseModel
from pyee.asyncio import AsyncIOEventEmitter

from harness import BURST, Tally, serve, timed


class Tick(BaseModel):
    number: int
    name: str
    value: float


async def events(subscribers):
    tally, emitter = Tally(subscribers), AsyncIOEventEmitter()
    for _ in range(subscribers):
        emitter.on("tick", lambda event: tally.hear(event))  # Each must be another function.

    async def burst():
        tally.expect()
        for number in range(BURST):
            emitter.emit("tick", Tick(number=number, name="tick", value=1.5))
        await tally.done.wait()

    return await timed(burst, operations=BURST)


serve(events)
