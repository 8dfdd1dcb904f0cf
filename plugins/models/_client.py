"""Streaming one reply over HTTP, with retries."""

import contextlib
import email.utils
import json
import random
import time
from collections.abc import AsyncIterator
from typing import Any

import anyio
import attrs
import httpx
from httpx_sse import EventSource, ServerSentEvent

from cellbus.kernel import CallFailed, Context, describe
from cellbus.plugins.contracts import ModelReply, QueryModel, TextStreamed

from ._anthropic import Messages
from ._openai import ChatCompletions
from ._protocol import Exchange, ProviderError, error_message
from ._providers import Endpoint, ModelSettings

_MAX_ERROR_BYTES = 4096


def new_client(settings: ModelSettings) -> httpx.AsyncClient:
    """This blocks, while it loads certificates."""
    timeout = httpx.Timeout(settings.silence_s, connect=30, pool=None)
    return httpx.AsyncClient(timeout=timeout, limits=httpx.Limits(max_connections=256))


@attrs.define
class Query:
    client: httpx.AsyncClient
    endpoint: Endpoint
    request: QueryModel
    ctx: Context
    _with_temperature: bool = True
    _shown: list[str] = attrs.Factory(list)

    async def reply(self) -> ModelReply:
        settings: ModelSettings = self.ctx.settings
        failures = 0
        while True:
            try:
                return await self._attempt()
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                passing = not isinstance(error, (httpx.InvalidURL, httpx.UnsupportedProtocol))
                trouble = ProviderError(
                    f"The connection failed. {describe(error)}", passing=passing
                )
            except ProviderError as error:
                trouble = error
            if self._with_temperature and not trouble.passing and "temperature" in str(trouble):
                self._with_temperature = False  # Reasoning models refuse to be given one.
                continue
            backed_off_s = settings.first_wait_s * 2**failures * random.uniform(0.75, 1.25)
            wait_s = (
                min(backed_off_s, settings.max_wait_s) if trouble.wait_s is None else trouble.wait_s
            )
            failures += 1
            if not trouble.passing or failures > settings.retries or wait_s > settings.max_wait_s:
                tried = f" (tried {failures} times)" if failures > 1 else ""
                message = self.endpoint.without_key(f"{self.endpoint.model}: {trouble}")
                raise CallFailed(message[:2000] + tried)
            await anyio.sleep(wait_s)

    async def _attempt(self) -> ModelReply:
        endpoint = self.endpoint
        exchange = Messages() if endpoint.protocol == "anthropic" else ChatCompletions()
        body = exchange.body(self.request, endpoint.name)
        if self._with_temperature and self.request.temperature is not None:
            body["temperature"] = self.request.temperature
        content = json.dumps(body).encode()
        headers = {"content-type": "application/json", **exchange.headers(endpoint.key)}
        url = endpoint.base_url + exchange.path
        try:
            async with self.client.stream(
                "POST", url, content=content, headers=headers
            ) as response:
                await _check(response)
                async with _events(response, self.ctx.settings.max_reply_bytes) as events:
                    await self._read(events, exchange)
            reply = exchange.reply(endpoint.model)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ProviderError(f"The stream is malformed. {describe(error)}") from None
        finally:
            used = exchange.input_tokens + exchange.output_tokens
            if exchange.text or exchange.uses:  # If the server didn't count, a budget still must.
                used = used or (len(content) + sum(map(len, exchange.text))) // 4
            parts = {"input_tokens": exchange.input_tokens, "output_tokens": exchange.output_tokens}
            self.ctx.charge({meter: n for meter, n in (parts | {"tokens": used}).items() if n > 0})
        return reply

    async def _read(self, events: AsyncIterator[ServerSentEvent], exchange: Exchange) -> None:
        before, seen = "".join(self._shown), 0  # What an attempt that broke has already published.
        async for event in events:
            if event.data.strip() == "[DONE]":
                exchange.finished = True
            elif event.data:
                exchange.feed(json.loads(event.data))
            text, replaces = "".join(exchange.text[seen:]), False
            seen = len(exchange.text)
            if before and (text or exchange.finished):
                whole = "".join(exchange.text)
                if before.startswith(whole) and not exchange.finished:
                    continue
                replaces = not whole.startswith(before)
                text, before = whole if replaces else whole[len(before) :], ""
            if text or replaces:
                self._shown[0 if replaces else len(self._shown) :] = [text]
                await self.ctx.publish(TextStreamed(text=text, replaces=replaces))


@contextlib.asynccontextmanager
async def _events(
    response: httpx.Response, limit: int
) -> AsyncIterator[AsyncIterator[ServerSentEvent]]:
    response.stream = _Capped(response.stream, limit)
    events = EventSource(response).aiter_sse()
    try:
        yield events
    finally:
        await _unwind(events)


async def _unwind(stream: AsyncIterator[Any]) -> None:
    """httpx's nested generators don't close each other, but a cancelled read ends them all."""
    with anyio.move_on_after(0), contextlib.suppress(ProviderError, httpx.HTTPError):
        async for _ in stream:
            pass


@attrs.define
class _Capped(httpx.AsyncByteStream):
    _stream: Any
    _left: int
    _chunks: Any = None

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._chunks = aiter(self._stream)
        return self

    async def __anext__(self) -> bytes:
        chunk: bytes = await anext(self._chunks)
        self._left -= len(chunk)
        if self._left < 0:
            await _unwind(self._chunks)
            raise ProviderError("The reply is over max_reply_bytes.")
        return chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _check(response: httpx.Response) -> None:
    status = response.status_code
    if status == 200 and "text/event-stream" in response.headers.get("content-type", ""):
        return
    response.stream = _Capped(response.stream, 1 << 20)
    body: Any = (await response.aread())[:_MAX_ERROR_BYTES].decode(errors="replace")
    with contextlib.suppress(ValueError):
        body = json.loads(body)
    said = "200, but not a stream" if status == 200 else status
    passing = status in (408, 409, 429) or status >= 500
    wait_s = _retry_after(response.headers)
    raise ProviderError(f"HTTP {said}: {error_message(body)}", passing=passing, wait_s=wait_s)


def _retry_after(headers: httpx.Headers) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit_s)
    with contextlib.suppress(KeyError, ValueError):
        return max(
            0.0, email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
        )
    return None
