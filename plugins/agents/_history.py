"""Keeping a history valid, and short enough."""

from collections.abc import Sequence

from cellbus.plugins.contracts import ChatMessage, ToolUse

from . import _prompts


def size(message: ChatMessage) -> int:
    return len(message.text) + sum(len(repr(use.arguments)) for use in message.tool_uses)


def with_unique_ids(uses: Sequence[ToolUse], history: Sequence[ChatMessage]) -> tuple[ToolUse, ...]:
    """Some servers give no ids, or the same ones in every reply."""
    taken, unique = {"", *(message.answers for message in history)}, []
    for number, use in enumerate(uses):
        if use.id in taken:
            use = use.model_copy(update={"id": f"call_{len(taken)}_{len(history)}_{number}"})
        taken.add(use.id)
        unique.append(use)
    return tuple(unique)


def older_part(history: Sequence[ChatMessage], limit: int) -> int:
    """How many messages to summarise, if any. No result is parted from its call."""
    if sum(map(size, history)) <= limit:
        return 0
    start, kept = len(history) - 1, size(history[-1])
    while start and (kept := kept + size(history[start - 1])) <= limit // 3:
        start -= 1
    while start and history[start].role == "tool":
        start -= 1
    return start if start > 1 else 0


def as_transcript(messages: Sequence[ChatMessage], limit: int) -> str:
    def lines(message: ChatMessage) -> str:
        uses = (
            f"\ncalls {use.name}({_prompts.as_text(use.arguments)})" for use in message.tool_uses
        )
        return f"[{message.role}] {message.text}{''.join(uses)}"

    return _prompts.cut("\n\n".join(map(lines, messages)), limit)


def progress(messages: Sequence[ChatMessage]) -> str:
    """What a turn had done, for when no model can be asked to say."""
    names = {use.id: use.name for message in messages for use in message.tool_uses}
    rows = [
        f"- {names.get(each.answers or '', each.role)}: {_prompts.cut(each.text, 500)}"
        for each in messages[1:]
        if each.text
    ]
    return "\n".join(["Progress so far:", *rows[-30:]]) if rows else "No progress was made."
