import contextlib

from pydantic_monty import AsyncMonty

from harness import CALLS, calling, now, serve, timed, typical


async def echo(x):
    return x


@contextlib.asynccontextmanager
async def session(pool):
    async with pool.checkout(limits={"max_suspensions": 10**9}) as checked_out:
        yield lambda code: checked_out.feed_run(code, external_lookup={"echo": echo})


async def new_session():
    async def once():
        began = now()
        async with session(pool) as run:
            assert await run("1 + 1") == 2
            return now() - began

    async with AsyncMonty() as pool:
        await once()
        return await typical(once, 7)


async def repeat(code, operations):
    async with AsyncMonty() as pool, session(pool) as run:
        await run(code)
        return await timed(lambda: run(code), operations=operations)


async def trivial():
    return await repeat("1 + 1", 1)


async def tool_call():
    return await repeat(calling("await echo"), CALLS)


serve(new_session, trivial, tool_call)
