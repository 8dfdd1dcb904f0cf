"""The floor for remote calls: it answers each entry of one stream with an entry in another."""

import json
import sys

import anyio
import coredis


async def main(url):
    async with coredis.Redis.from_url(url) as client:
        await client.xgroup_create("asks", "all", "0", mkstream=True)
        print("ready", flush=True)
        while True:
            found = await client.xreadgroup("all", "one", {"asks": ">"}, block=0, noack=True)
            for entry in found[b"asks"]:
                reply = json.loads(entry.field_values[b"json"])["x"]
                await client.xadd("replies", {"json": json.dumps({"reply": reply})})


anyio.run(main, sys.argv[1])
