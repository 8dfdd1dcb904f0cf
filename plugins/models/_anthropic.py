"""Anthropic's Messages protocol."""

from typing import Any

import attrs

from cellbus.bus import encode
from cellbus.plugins.contracts import ChatMessage, ModelReply, QueryModel

from ._protocol import Exchange, PartialUse, ProviderError, as_json, error_message

_MAX_TOKENS = 8192  # The protocol demands a limit.
_PASSING = ("overloaded_error", "api_error", "rate_limit_error", "timeout_error")
_CUT_OFF = ("max_tokens", "model_context_window_exceeded", "refusal")
_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


@attrs.define
class Messages(Exchange):
    path = "/v1/messages"

    _by_index: dict[int, PartialUse] = attrs.Factory(dict)
    _thinking: dict[int, dict[str, Any]] = attrs.Factory(dict)
    _usage: dict[str, int] = attrs.Factory(dict)
    _structured: bool = False

    def headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def body(self, request: QueryModel, name: str) -> dict[str, Any]:
        turns: list[dict[str, Any]] = []
        for message in request.transcript:
            role = "assistant" if message.role == "assistant" else "user"
            if blocks := _blocks(message):
                if not turns or turns[-1]["role"] != role:
                    turns.append({"role": role, "content": []})
                turns[-1]["content"] += blocks
        limit = request.max_tokens or _MAX_TOKENS
        body: dict[str, Any] = {
            "model": name,
            "messages": turns,
            "max_tokens": limit,
            "stream": True,
        }
        if request.system:
            body["system"] = request.system
        if request.output_schema is not None:
            # A forced tool takes any schema, where the native format refuses many keywords.
            self._structured = True
            body["tools"] = [{"name": "reply", "input_schema": request.output_schema}]
            body["tool_choice"] = {"type": "tool", "name": "reply"}
        elif request.tools:
            body["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in request.tools
            ]
            if not request.may_use_tools:
                body["tool_choice"] = {"type": "none"}
        return body

    def feed(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "error", "error": error}:
                raise ProviderError(error_message(error), passing=error.get("type") in _PASSING)
            case {"type": "message_start", "message": message}:
                self._count(message.get("usage"))
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._open(index, block)
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                self._extend(index, delta)
            case {"type": "message_delta", "delta": delta}:
                self.cut_off = delta.get("stop_reason") in _CUT_OFF
                self._count(event.get("usage"))
            case {"type": "message_stop"}:
                self.finished = True

    def _open(self, index: int, block: dict[str, Any]) -> None:
        if block["type"] == "tool_use":
            given = [as_json(block["input"])] if block.get("input") else []
            self._by_index[index] = PartialUse(block["id"], block["name"], given)
            self.uses.append(self._by_index[index])
        elif block["type"] in ("thinking", "redacted_thinking"):
            self._thinking[index] = dict(block)
        elif block.get("text"):
            self.text.append(block["text"])

    def _extend(self, index: int, delta: dict[str, Any]) -> None:
        if delta["type"] == "text_delta":
            self.text.append(delta["text"])
        elif delta["type"] == "input_json_delta" and index in self._by_index:
            self._by_index[index].pieces.append(delta["partial_json"])
        elif delta["type"] in ("thinking_delta", "signature_delta"):
            block, field = self._thinking[index], delta["type"].removesuffix("_delta")
            block[field] = block.get(field, "") + delta[field]

    def _count(self, usage: dict[str, Any] | None) -> None:
        """Counts are running totals, and the input's leaves out what was cached."""
        self._usage |= {key: n for key, n in (usage or {}).items() if isinstance(n, int)}
        self.input_tokens = sum(self._usage.get(key, 0) for key in _INPUT)
        self.output_tokens = self._usage.get("output_tokens", 0)

    def reasoning(self) -> dict[str, Any] | None:
        return {"blocks": list(self._thinking.values())} if self._thinking else None

    def reply(self, model: str) -> ModelReply:
        if self._structured and self.uses:
            self.text, self.uses = self.uses[0].pieces, []
        return super().reply(model)


def _blocks(message: ChatMessage) -> list[dict[str, Any]]:
    if message.role == "tool":
        result = {
            "tool_use_id": message.answers,
            "content": message.text,
            "is_error": message.is_error,
        }
        return [{"type": "tool_result", **result}]
    text = [{"type": "text", "text": message.text}] if message.text.strip() else []
    uses = [
        {"type": "tool_use", "id": use.id, "name": use.name, "input": encode(use.arguments)}
        for use in message.tool_uses
    ]
    return [*(message.reasoning or {}).get("blocks", ()), *text, *uses]
