"""Measures cellbus beside a floor or a peer, in alternating passes, and prints their ratio."""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

PASSES, BURST, CALLS, STEPS = 9, 50, 500, 20
HERE = Path(__file__).parent
now = time.perf_counter


async def timed(step, *, operations=1, seconds=0.15):
    """Seconds for each operation, where one step makes this many."""
    began, steps = now(), 0
    while (took := now() - began) < seconds:
        await step()
        steps += 1
    return took / steps / operations


async def typical(measure, times, pause_s=0.03, sleep=asyncio.sleep):
    """The median of a few measurements, each after a pause."""
    took = []
    for _ in range(times):
        await sleep(pause_s)
        took.append(await measure())
    return statistics.median(took)


class Tally:
    """Lets a publisher wait until every subscriber has heard its whole burst."""

    def __init__(self, subscribers, make_event=asyncio.Event):
        self.each_burst, self.make_event = BURST * subscribers, make_event

    def expect(self):
        self.left, self.done = self.each_burst, self.make_event()

    async def hear(self, event):
        self.left -= 1
        if not self.left:
            self.done.set()


def calling(function):
    return f"for i in range({CALLS}):\n    {function}(x=i)"


def proportional_mb(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def peer_command(name, *arguments):
    """A peer has an environment of its own, which `make bench` makes."""
    return [Path(sys.prefix, "peers", name, "bin/python"), HERE / f"peer_{name}.py", *arguments]


@contextlib.contextmanager
def peer(name):
    """Gives `measurement(function, *arguments)`, which has that peer's process take one."""

    def measurement(*call):
        async def take():
            print(json.dumps(call), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return take

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(peer_command(name), **pipes) as process:
        yield measurement


def serve(*functions):
    """A peer's side of that. It is idle while cellbus is measured."""
    answers, by_name = os.fdopen(os.dup(1), "w"), {each.__name__: each for each in functions}
    os.dup2(2, 1)
    for name, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(asyncio.run(by_name[name](*arguments))), file=answers, flush=True)


async def compare(work, ours, beside, other, *, at_most=None, goal=None, passes=PASSES, unit="s"):
    """`ours` and `other` each return a cost. The ratio is the median over pairs of passes."""
    await ours(), await other()
    pairs = [(await ours(), await other()) for _ in range(passes)]
    report(work, beside, pairs, at_most=at_most, goal=goal, unit=unit)


def report(work, beside, pairs, *, at_most=None, goal=None, unit="s"):
    ratios = sorted(a / b for a, b in pairs)
    ratio = statistics.median(ratios)
    a, b = (show(statistics.median(side), unit) for side in zip(*pairs, strict=True))
    verdict = " | ".join(
        "" if bound is None else f"{bound:.3g}: {'met' if ratio <= bound else 'MISSED'}"
        for bound in (at_most, goal)
    )
    spread = f"{ratios[0]:.3g} to {ratios[-1]:.3g}"
    print(f"| {work} | {a} | {beside} | {b} | {ratio:.3g} | {spread} | {verdict} |", flush=True)


def heading():
    print("| Work | cellbus | Beside | Its cost | Ratio | Spread | At most | Goal |")
    print("|---|---|---|---|---|---|---|---|", flush=True)


def show(cost, unit):
    if unit != "s":
        return f"{cost:.3g} {unit}"
    if cost < 1e-3:
        return f"{cost * 1e6:.3g} µs"
    return f"{cost * 1e3:.3g} ms" if cost < 1 else f"{cost:.3g} s"
