"""Models behind the OpenAI and Anthropic protocols."""

from collections.abc import AsyncIterator
from typing import Any

import anyio
import anyio.to_thread
import attrs

from cellbus.kernel import CallFailed, Context, Plugin
from cellbus.plugins.contracts import ChatMessage, ModelReply, QueryModel

from ._providers import ModelSettings, resolve

__all__ = ["models"]


def models(default: str | None = None, **settings: Any) -> Plugin:
    """Make the plugin that answers `QueryModel`. Its settings are listed in docs/agents.md."""
    plugin = Plugin("models", settings=ModelSettings)
    plugin.lifespan(_lifespan)
    plugin.handle(QueryModel, effect="read")(query_model)
    return plugin.configure(default=default, **settings)


@attrs.define
class _Connections:
    """httpx is imported and set up only when a model is first asked."""

    client: Any = None
    _opening: anyio.Lock = attrs.Factory(anyio.Lock)

    async def open(self, settings: ModelSettings) -> Any:
        def make() -> Any:
            from ._client import new_client

            return new_client(settings)

        if self.client is None:
            async with self._opening:
                self.client = self.client or await anyio.to_thread.run_sync(make)
        return self.client


async def _lifespan() -> AsyncIterator[_Connections]:
    yield (connections := _Connections())
    if connections.client is not None:
        await connections.client.aclose()


async def query_model(request: QueryModel, ctx: Context) -> ModelReply:
    endpoint = resolve(request.model, ctx.settings)
    client = await ctx.state.open(ctx.settings)
    from ._client import Query

    if (schema := request.output_schema) is None:
        return await Query(client, endpoint, request, ctx).reply()

    def make_shape() -> Any:
        from ._structured import Shape

        return Shape(schema)

    shape = await ctx.run_in_thread(make_shape)
    request = request.model_copy(update={"output_schema": shape.to_send})
    for _ in ("first try", "repair"):
        reply = await Query(client, endpoint, request, ctx).reply()
        try:
            data = await ctx.run_in_thread(lambda: shape.read(reply.text))  # noqa: B023
            return reply.model_copy(update={"data": data})
        except ValueError as error:
            problem = str(error)
        messages = (*request.transcript, ChatMessage(role="assistant", text=reply.text))
        prompt = f"That doesn't fit the schema: {problem}. Reply again, with only the JSON."
        request = request.model_copy(update={"messages": messages, "prompt": prompt})
    raise CallFailed(f"The reply of {endpoint.model} doesn't fit the schema: {problem}")
