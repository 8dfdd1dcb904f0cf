"""Measures cellbus beside a floor or a peer, in alternating passes, and prints their ratio."""

import statistics
import time

PASSES = 9
now = time.perf_counter


async def timed(step, *, operations=1, seconds=0.15):
    """Seconds for each operation, where one step makes this many."""
    began, steps = now(), 0
    while (took := now() - began) < seconds:
        await step()
        steps += 1
    return took / steps / operations


async def compare(work, ours, beside, other, *, at_most=None, passes=PASSES, unit="s"):
    """`ours` and `other` each return a cost. The ratio is the median over pairs of passes."""
    await ours(), await other()
    pairs = [(await ours(), await other()) for _ in range(passes)]
    report(work, beside, pairs, at_most=at_most, unit=unit)


def report(work, beside, pairs, *, at_most=None, unit="s"):
    ratios = sorted(a / b for a, b in pairs)
    ratio = statistics.median(ratios)
    a, b = (show(statistics.median(side), unit) for side in zip(*pairs, strict=True))
    verdict = "" if at_most is None else f"{at_most:.3g}: {'met' if ratio <= at_most else 'MISSED'}"
    spread = f"{ratios[0]:.3g} to {ratios[-1]:.3g}"
    print(f"| {work} | {a} | {beside} | {b} | {ratio:.3g} | {spread} | {verdict} |", flush=True)


def heading():
    print("| Work | cellbus | Beside | Its cost | Ratio | Spread | At most |")
    print("|---|---|---|---|---|---|---|", flush=True)


def show(cost, unit):
    if unit != "s":
        return f"{cost:.3g} {unit}"
    if cost < 1e-3:
        return f"{cost * 1e6:.3g} µs"
    return f"{cost * 1e3:.3g} ms" if cost < 1 else f"{cost:.3g} s"
