"""Recall over many notes, and look-ups that go out together."""

import contextlib
import itertools
import random
import sqlite3
import tempfile
from pathlib import Path

import anyio

import cellbus
from cellbus.plugins.contracts import Hit
from cellbus.plugins.memory import _index, memory
from cellbus.testing import ScriptedModel, use

from harness import compare, timed

NOTES, LOOK_UP_S = 100_000, 0.2


async def recall(backend):
    chance, words = random.Random(0), [f"w{n}" for n in range(30_000)]
    weights = list(
        itertools.accumulate(1 / rank for rank in range(1, len(words) + 1))
    )  # Zipf's law.
    texts = (" ".join(chance.choices(words, cum_weights=weights, k=20)) for _ in range(NOTES))
    queries = [" ".join(chance.sample(words[20:2000], 3)) for _ in range(20)]
    with tempfile.TemporaryDirectory() as folder:
        with _index.open_notes(Path(folder, "memory.db"), write=True) as db:
            _index.add(db, (Hit.of("note", "bench", text) for text in texts))

        async def ours():
            for query in queries:
                await run.call(cellbus.CallTool(name="memory_recall", arguments={"query": query}))

        async def bare():
            sql = "SELECT text FROM words WHERE words MATCH ? ORDER BY rank LIMIT 8"
            for query in queries:
                db.execute(sql, [query.replace(" ", " OR ")]).fetchall()

        with contextlib.closing(sqlite3.connect(Path(folder, "memory.db"))) as db:
            async with cellbus.open_kernel(memory(folder)) as kernel, kernel.open_run() as run:
                await compare(
                    f"Recall over {NOTES:,} notes, {backend}",
                    lambda: timed(ours, operations=len(queries)),
                    "A bare FTS5 query",
                    lambda: timed(bare, operations=len(queries)),
                    at_most=2,
                )


async def look_ups(backend):
    plugin = cellbus.Plugin("service")

    @cellbus.tool(plugin, effect="read")
    async def look_up(key: int) -> int:
        await anyio.sleep(LOOK_UP_S)
        return key

    def think(request):
        count = request.messages[0].text
        return (
            "Done" if request.messages[1:] else [use("look_up", key=n) for n in range(int(count))]
        )

    with tempfile.TemporaryDirectory() as folder:
        where = {"workspace": folder, "data": folder, "journal": f"{folder}/j.db"}
        async with cellbus.open_host(plugin, ScriptedModel(think, repeat=True), **where) as kernel:

            def turn(count):
                return lambda: timed(lambda: kernel.call(cellbus.AskAgent(prompt=str(count))))

            await compare(
                f"A turn with four look-ups, {backend}", turn(4), "One", turn(1), at_most=1.2
            )


async def main(backend):
    await recall(backend)
    await look_ups(backend)
