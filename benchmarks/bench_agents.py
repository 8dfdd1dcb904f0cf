"""Many sub-agents beside one, and the loop's own cost beside pydantic-ai's."""

import cellbus
from cellbus.plugins.agents import Agent, agents
from cellbus.testing import ScriptedModel, use

from bench_cells import plugin
from harness import compare, now

STEPS = 20


async def fan_out(count):
    starts = [use("worker", prompt=str(n), model="slow", blocking=True) for n in range(count)]
    slow = ScriptedModel("Done", model="slow", delay_s=1, repeat=True)
    async with cellbus.open_kernel(ScriptedModel(starts, "All done"), slow, agents()) as kernel:
        began = now()
        await kernel.call(cellbus.AskAgent(prompt="Go"))
        assert len(slow.requests) == count
        return now() - began


async def our_steps():
    model = ScriptedModel(*(use("echo", x=n) for n in range(STEPS)), "Done")
    agent = Agent(id="bench", tools=["echo"], max_iterations=STEPS + 1)
    async with cellbus.open_kernel(model, plugin, agents(agent)) as kernel:
        began = now()
        assert (await kernel.call(cellbus.AskAgent(agent="bench", prompt="Go"))).text == "Done"
        return (now() - began) / STEPS


async def their_steps():
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    parts = iter([*(ToolCallPart("echo", {"x": n}) for n in range(STEPS)), TextPart("Done")])

    async def model(messages, info):
        return ModelResponse(parts=[next(parts)])

    async def echo(x: int) -> int:
        return x

    agent = Agent(FunctionModel(model), tools=[echo])
    began = now()
    assert (await agent.run("Go")).output == "Done"
    return (now() - began) / STEPS


async def main(backend):
    work = f"Fifty sub-agents, {backend}"
    await compare(work, lambda: fan_out(50), "one", lambda: fan_out(1), at_most=1.3, passes=3)
    if backend == "asyncio":
        await compare("An agent's step", our_steps, "pydantic-ai", their_steps, at_most=1)
