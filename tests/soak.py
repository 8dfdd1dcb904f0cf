"""Random faults over concurrent runs: python tests/soak.py [FAULTS [RUNS [SEED]]]

The seed fixes each run's faults and their timing, though not how the runs interleave.
"""

import contextlib
import gc
import itertools
import json
import logging
import os
import random
import re
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import anyio
import attrs

import cellbus
from cellbus import CallCancelled, CallTimeout, Event, EventsMissed, Plugin, RunCell
from cellbus.bus import read_journal
from cellbus.plugins.agents import Agent, agents
from cellbus.plugins.cells import cells
from cellbus.plugins.models import models

from servers import calls, says
from support import Job, descendants, eventually, hang_job, jobs, toolbox

ROUNDS, PATIENCE_S = 5, 120
STUCK = ["while True: pass", "time.sleep(600)", "tool_call_batched([{'tool': 'hang'}] * 3)"]


@attrs.define
class World:
    """What all runs share."""

    orders: itertools.count = attrs.Factory(itertools.count)
    payments: Counter = attrs.Factory(Counter)
    missed: Counter = attrs.Factory(Counter)
    faults: Counter = attrs.Factory(Counter)
    breaks: dict = attrs.Factory(dict)  # By order: where its model's next streams break.
    kernel: cellbus.Kernel = None

    def plugin(self):
        plugin = Plugin("world")

        @cellbus.tool(plugin, effect="write")
        async def pay(order: int) -> int:
            self.payments[order] += 1
            await anyio.sleep(0.002)
            return order

        @plugin.subscribe(EventsMissed)
        async def count(event):
            self.missed[event.subscriber] += event.count

        return plugin

    async def serve_model(self, client):
        async with client:
            data = b""
            with contextlib.suppress(anyio.EndOfStream, anyio.BrokenResourceError):
                while not data.endswith(b"}") or not is_json(data.partition(b"\r\n\r\n")[2]):
                    data += await client.receive()
                messages = json.loads(data.partition(b"\r\n\r\n")[2])["messages"]
                order = int([each for each in messages if each["role"] == "user"][-1]["content"])
                is_paid = messages[-1]["role"] == "tool"
                body = says("Paid ", str(order)) if is_paid else calls("pay", order=order)
                head = f"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {len(body)}\r\n"
                reply = f"{head}content-type: text/event-stream\r\n\r\n".encode() + body
                await client.send(
                    reply[: self.breaks[order].pop()] if self.breaks[order] else reply
                )


def is_json(data):
    try:
        return json.loads(data) is not None
    except ValueError:
        return False


@attrs.define
class Runner:
    """One run, and what its session's variable `marks` must be."""

    world: World
    run: cellbus.Run
    chance: random.Random
    name: str
    marks: dict = attrs.Factory(lambda: {0: [[]]})  # What it may be after each cell.
    pid: int = 0

    async def go(self, count):
        faults = [self.cancel, self.time_limit, self.deadline, self.kill, self.c_call]
        faults += [self.unload, self.stall, self.break_stream]
        for _ in range(
            2
        ):  # Once the second has run, the first has left a checkpoint to go back to.
            await self.probe(None, None)
        for fault in self.chance.choices(faults, k=count):
            self.world.faults[fault.__name__] += 1
            with anyio.fail_after(PATIENCE_S):
                await fault()

    def cell(self, ending, **fields):
        order = next(self.world.orders)
        code = f"marks.append({order}); print('go'); tools.pay(order={order})\n{ending}"
        return order, RunCell(code=code, **fields)

    async def probe(self, order, result):
        """Look at the variables, and hold them against what the results said of them."""
        code = "import os, time; marks = globals().get('marks', []); [os.getpid(), marks]"
        if result is not None and result.number:
            self.note(result, order)
        while True:
            self.note(look := await self.run.call(RunCell(code=code)), None)
            if look.status != "crashed":  # By a kill that came late.
                break
        self.pid, found = look.value
        assert found in self.marks[look.number], (found, self.marks[look.number], result, look)
        self.marks[look.number] = [found]

    def note(self, result, order):
        assert result.state != "lost", result
        is_whole = result.state == "kept" or result.restored_to == result.number
        before = self.marks[max(self.marks) if is_whole else result.restored_to]
        was_killed = any(each.startswith(("The worker", "The cell")) for each in result.lost)
        was_undone = was_killed and not is_whole
        ran = [[*each, order] for each in before]
        is_sure = "go" in result.stdout  # Otherwise it was stopped on one side or the other.
        self.marks[result.number] = (
            before if was_undone or order is None else ran + before * (not is_sure)
        )

    async def stopped(self, order, handle):
        try:
            result = await handle.result()
            assert result.status in ("timeout", "crashed"), result
        except (CallCancelled, CallTimeout) as error:
            result = error.partial
        await self.probe(order, result)

    async def cancel(self):
        order, request = self.cell(self.chance.choice(STUCK))
        handle = self.run.start(request)
        await anyio.sleep(self.moment())
        handle.cancel()
        await self.stopped(order, handle)

    async def time_limit(self, ending=None):
        order, request = self.cell(ending or self.chance.choice(STUCK), limit_s=self.moment())
        await self.stopped(order, self.run.start(request))

    async def deadline(self):
        order, request = self.cell(self.chance.choice(STUCK))
        await self.stopped(order, self.run.start(request, timeout_s=self.moment()))

    async def kill(self):
        order, request = self.cell(self.chance.choice(STUCK[1:]))
        handle = self.run.start(request, timeout_s=3)  # The kill may come before the cell does.
        await anyio.sleep(self.moment())
        os.kill(self.pid, signal.SIGKILL)
        await self.stopped(order, handle)

    async def c_call(self):
        order, request = self.cell("emit('stuck'); sum(range(10**12))")
        async with self.run.events(cellbus.Emitted) as events:
            handle = self.run.start(request)
            await anext(events)
        await anyio.sleep(self.moment())
        handle.cancel()
        await self.stopped(order, handle)

    async def unload(self):
        await self.world.kernel.load(jobs(self.name, **{self.name: hang_job}))
        handles = [self.run.start(Job(name=self.name)) for _ in range(3)]
        await anyio.sleep(self.chance.choice([0, 0.01]))
        await self.world.kernel.unload(self.name)
        for handle in handles:
            try:
                raise AssertionError(await handle.result())
            except (CallCancelled, cellbus.NoHandler):
                pass

    async def stall(self):
        plugin, heard, release = Plugin(self.name), [], anyio.Event()
        kind = KINDS[int(self.name)]

        @plugin.subscribe(kind, capacity=4, stall_s=0.01)
        async def stuck(event):
            await release.wait()
            heard.append(event.number)

        await self.world.kernel.load(plugin)
        for number in range(count := self.chance.randrange(10, 100)):
            await self.world.kernel.publish(kind(number=number))
        release.set()
        await self.world.kernel.unload(self.name)
        await eventually(
            lambda: len(heard) + self.world.missed[f"{self.name}.stuck"] == count, PATIENCE_S
        )
        assert heard == sorted(set(heard)) and self.world.missed.pop(f"{self.name}.stuck")

    async def break_stream(self):
        order = next(self.world.orders)
        self.world.breaks[order] = [self.chance.randrange(1, 330) for _ in range(2)]
        request = cellbus.AskAgent(agent="payer", prompt=str(order), conversation=str(order))
        reply = await self.run.call(request)
        assert (reply.text, self.world.payments[order]) == (f"Paid {order}", 1), reply
        del self.world.breaks[order]

    def moment(self):
        return self.chance.uniform(0.0005, 0.2) * self.chance.choice([0.05, 1])


class Numbered(Event):
    number: int


KINDS = [type(f"Numbered{n}", (Numbered,), {"__module__": __name__}) for n in range(100)]


def holdings():
    gc.collect()
    return {
        "MB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        >> 20,
        "descriptors": len(os.listdir("/proc/self/fd")),
        # Not those of the back ends' own pools, which end after ten idle seconds.
        "threads": sum(not re.match("AnyIO|Trio", each.name) for each in threading.enumerate()),
        "processes": len(descendants(os.getpid())),
        "objects": len(gc.get_objects()),
    }


def check_pairs(journal):
    count = 0
    with read_journal(journal) as records:
        for run in records.runs():
            seen = Counter((each.call_id, each.type) for each in records.events(run.id))
            started = {id: n for (id, kind), n in seen.items() if kind == "call.started"}
            assert started == {id: n for (id, kind), n in seen.items() if kind == "call.finished"}
            assert set(started.values()) == {1}
            count += len(started)
    return count


async def soak(folder, faults, runs, seed):
    world, after, outside = World(), [], len(descendants(os.getpid()))

    async def runner(round, number):
        async with world.kernel.open_run() as run:
            chance = random.Random(f"{seed} {round} {number}")
            await Runner(world, run, chance, str(number)).go(faults // ROUNDS // runs)

    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as server,
    ):
        server.start_soon(listener.serve, world.serve_model)
        url = f"http://127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"
        model = models("own:m", providers={"own": {"base_url": url}}).configure(first_wait_s=0.001)
        plugins = (
            toolbox,
            world.plugin(),
            cells(grace_s=0.1),
            model,
            agents(Agent(id="payer", tools=["pay"])),
        )
        async with cellbus.open_kernel(*plugins, journal=f"{folder}/j.db") as world.kernel:
            for round in range(ROUNDS):
                async with anyio.create_task_group() as runners:
                    for number in range(runs):
                        runners.start_soon(runner, round, number)
                # A zygote, and the spare session's supervisor and worker.
                await eventually(lambda: len(descendants(os.getpid())) == outside + 3, 30)
                assert set(world.payments.values()) <= {1}
                world.payments.clear()
                after.append(holdings())
        server.cancel_scope.cancel()
    assert len(descendants(os.getpid())) == outside
    print(
        f"{world.faults.total()} faults {dict(world.faults)}, {check_pairs(f'{folder}/j.db')} calls"
    )
    print(*after, sep="\n")
    warm, last = after[1], after[-1]
    for name, slack in {
        "MB": 1.15,
        "objects": 1.02,
        "descriptors": 1,
        "threads": 1,
        "processes": 1,
    }.items():
        assert last[name] <= max(warm[name], after[2][name]) * slack, (name, after)


def main(faults=10_000, runs=50, seed=0):
    logging.getLogger("cellbus").addFilter(lambda record: ".stuck " not in record.getMessage())
    for backend in ("asyncio", "trio"):  # Half of the faults each.
        with tempfile.TemporaryDirectory() as folder:
            anyio.run(soak, folder, faults // 2, runs, f"{seed} {backend}", backend=backend)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
