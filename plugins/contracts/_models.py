"""Asking a model."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from cellbus.bus import Event, Message
from cellbus.kernel import Request

from ._text import one_line


class ToolSpec(Message):
    name: str
    description: str
    parameters: dict[str, Any]


class ToolUse(Message):
    """A model's wish to call a tool."""

    id: str = ""
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    malformed: str | None = None
    """What is wrong with the arguments as they were sent. Such a call must not be made."""


class ChatMessage(Message):
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_uses: tuple[ToolUse, ...] = ()
    answers: str | None = None
    """In a tool's message, the id of its `ToolUse`."""
    is_error: bool = False
    reasoning: dict[str, Any] | None = None
    """What the provider wants back with this message, in its own form."""


class ModelReply(Message):
    text: str = ""
    tool_uses: tuple[ToolUse, ...] = ()
    data: Any = None
    """The value that fits the request's `output_schema`."""
    reasoning: dict[str, Any] | None = None
    cut_off: bool = False
    """Whether the provider ended the reply early, at a limit or by a filter."""
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0


class QueryModel(
    Request[ModelReply],
    kind="model",
    target="model",
    cost={"calls": 1, "model_calls": 1, "tokens": 0},
):
    """Ask a model, named as ``PROVIDER:NAME``. A `prompt` is one more message from the user."""

    model: str = "default"
    prompt: str | None = None
    messages: tuple[ChatMessage, ...] = ()
    system: str | None = None
    tools: tuple[ToolSpec, ...] = ()
    may_use_tools: bool = True
    output_schema: dict[str, Any] | None = None
    temperature: float | None = None
    max_tokens: PositiveInt | None = None

    @property
    def transcript(self) -> tuple[ChatMessage, ...]:
        """The messages, and then the prompt."""
        if self.prompt is None:
            return self.messages
        return (*self.messages, ChatMessage(role="user", text=self.prompt))

    def call_summary(self) -> str:
        return one_line(self.prompt or "")


class TextStreamed(Event):
    """More of a model's reply."""

    text: str
    replaces: bool = False
    """The stream broke and the retry says something else: drop this call's text so far."""
