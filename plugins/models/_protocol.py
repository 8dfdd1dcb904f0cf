"""What the providers' protocols have in common. None of it does I/O."""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import attrs

from cellbus.bus import encode
from cellbus.plugins.contracts import ModelReply, QueryModel, ToolUse


class ProviderError(Exception):
    def __init__(self, message: str, *, passing: bool = False, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.passing, self.wait_s = passing, wait_s


@attrs.define
class PartialUse:
    id: str = ""
    name: str = ""
    pieces: list[str] = attrs.Factory(list)

    def finish(self, cut_off: bool) -> ToolUse:
        text = "".join(self.pieces).strip()
        try:
            arguments = json.loads(text) if text or cut_off else {}
            if not isinstance(arguments, dict):
                raise ValueError("they are not an object")
        except (ValueError, RecursionError) as error:
            problem = f"Its arguments are not a whole JSON object ({error}): {text[:200]!r}"
            return ToolUse(id=self.id, name=self.name or "unnamed", malformed=problem)
        return ToolUse(id=self.id, name=self.name or "unnamed", arguments=arguments)


@attrs.define
class Exchange(ABC):
    """One request, and its reply as the events of its stream are fed in."""

    path: ClassVar[str]

    text: list[str] = attrs.Factory(list)
    uses: list[PartialUse] = attrs.Factory(list)
    input_tokens: int = 0
    output_tokens: int = 0
    finished: bool = False
    cut_off: bool = False

    @abstractmethod
    def headers(self, key: str) -> dict[str, str]: ...

    @abstractmethod
    def body(self, request: QueryModel, name: str) -> dict[str, Any]: ...

    @abstractmethod
    def feed(self, event: dict[str, Any]) -> None: ...

    @abstractmethod
    def reasoning(self) -> dict[str, Any] | None: ...

    def reply(self, model: str) -> ModelReply:
        if not self.finished:
            raise ProviderError("The stream ended before the reply did.", passing=True)
        return ModelReply(
            text="".join(self.text),
            tool_uses=tuple(use.finish(self.cut_off) for use in self.uses),
            reasoning=self.reasoning(),
            cut_off=self.cut_off,
            model=model,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
        )


def as_json(value: Any) -> str:
    return json.dumps(encode(value), ensure_ascii=False)


def error_message(body: Any) -> str:
    """A provider's own words, from any of the usual shapes of an error."""
    while isinstance(body, dict) and (
        key := next((k for k in ("error", "message", "detail") if body.get(k)), None)
    ):
        body = body[key]
    return " ".join(str(body).split())
