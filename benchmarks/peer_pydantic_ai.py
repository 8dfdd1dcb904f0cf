from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from harness import STEPS, now, serve


async def steps():
    parts = iter([*(ToolCallPart("echo", {"x": n}) for n in range(STEPS)), TextPart("Done")])

    async def model(messages, info):
        return ModelResponse(parts=[next(parts)])

    async def echo(x: int) -> int:
        return x

    agent = Agent(FunctionModel(model), tools=[echo])
    began = now()
    assert (await agent.run("Go")).output == "Done"
    return (now() - began) / STEPS


serve(steps)
