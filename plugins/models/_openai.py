"""The Chat Completions protocol: OpenAI, Ollama, vLLM, llama.cpp and others."""

from typing import Any

import attrs

from cellbus.plugins.contracts import ChatMessage, QueryModel

from ._protocol import Exchange, PartialUse, ProviderError, as_json, error_message

_REASONING_FIELDS = ("reasoning_content", "reasoning")


@attrs.define
class ChatCompletions(Exchange):
    path = "/chat/completions"

    _by_index: dict[Any, PartialUse] = attrs.Factory(dict)
    _thoughts: dict[str, list[str]] = attrs.Factory(dict)

    def headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def body(self, request: QueryModel, name: str) -> dict[str, Any]:
        system = [{"role": "system", "content": request.system}] if request.system else []
        body: dict[str, Any] = {
            "model": name,
            "messages": [*system, *map(_message, request.transcript)],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.tools:
            body["tools"] = [
                {"type": "function", "function": t.model_dump()} for t in request.tools
            ]
            if not request.may_use_tools:
                body["tool_choice"] = "none"
        if request.output_schema is not None:
            schema = {"name": "reply", "schema": request.output_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if request.max_tokens is not None:
            body["max_completion_tokens"] = request.max_tokens
        return body

    def feed(self, event: dict[str, Any]) -> None:
        if event.get("error"):
            raise ProviderError(error_message(event), passing=True)
        if usage := event.get("usage"):
            self.input_tokens = int(usage.get("prompt_tokens") or 0)
            self.output_tokens = int(usage.get("completion_tokens") or 0)
        for choice in (event.get("choices") or ())[:1]:
            delta = choice.get("delta") or {}
            if text := delta.get("content") or delta.get("refusal"):
                self.text.append(text)
            for field in _REASONING_FIELDS:
                if delta.get(field):
                    self._thoughts.setdefault(field, []).append(delta[field])
            for piece in delta.get("tool_calls") or ():
                self._feed_use(piece)
            if reason := choice.get("finish_reason"):
                self.finished, self.cut_off = True, reason in ("length", "content_filter")

    def _feed_use(self, piece: dict[str, Any]) -> None:
        use, id = self._by_index.get(piece.get("index")), piece.get("id")
        if use is None or (id and use.id and id != use.id):  # Some servers give every call index 0.
            use = next((each for each in self.uses if id and use and each.id == id), None)
            if use is None:
                self.uses.append(use := PartialUse())
            self._by_index[piece.get("index")] = use
        function = piece.get("function") or {}
        use.id, use.name = id or use.id, function.get("name") or use.name
        if arguments := function.get("arguments"):
            use.pieces.append(arguments if isinstance(arguments, str) else as_json(arguments))

    def reasoning(self) -> dict[str, Any] | None:
        return {field: "".join(pieces) for field, pieces in self._thoughts.items()} or None


def _message(message: ChatMessage) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.role == "tool":
        fields["tool_call_id"] = message.answers
    if message.tool_uses:
        fields["tool_calls"] = [
            {
                "id": use.id,
                "type": "function",
                "function": {"name": use.name, "arguments": as_json(use.arguments)},
            }
            for use in message.tool_uses
        ]
    thoughts = message.reasoning or {}
    return fields | {field: thoughts[field] for field in _REASONING_FIELDS if field in thoughts}
