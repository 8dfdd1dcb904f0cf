import logging
import tempfile
import warnings

import bubus

from harness import BURST, Tally, serve, timed


class Tick(bubus.BaseEvent):
    number: int
    name: str
    value: float


async def events(subscribers, journaled=False):
    def listener():
        async def hear(event):
            await tally.hear(event)

        return hear

    async def burst():
        tally.expect()
        for event in [bus.dispatch(Tick(number=n, name="tick", value=1.5)) for n in range(BURST)]:
            await event
        assert tally.done.is_set()

    with tempfile.TemporaryDirectory() as folder:
        tally, bus = (
            Tally(subscribers),
            bubus.EventBus(wal_path=f"{folder}/log" if journaled else None),
        )
        for _ in range(subscribers):
            bus.on(Tick, listener())
        cost = await timed(burst, operations=BURST)
        await bus.stop(clear=True)
    return cost


warnings.simplefilter("ignore")  # That several handlers have one name.
logging.disable(logging.WARNING)
serve(events)
